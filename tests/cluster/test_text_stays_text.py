"""What users type reaches Slurm, the containers and the workers unchanged, and no shell evaluates it."""

import json
import shutil

import pytest

from tests.lab.cluster import Session, eventually

pytestmark = pytest.mark.slow

ODD = """a b'c"d $(touch pwned) `touch pwned` $HOME,e;%j %%*é#!=&"""
VALUES = {"ODD": ODD, "LINES": "one\ntwo\\n\n", "SPACES": "  ", "QUOTED": '"a=b,c=d"', "EMPTY": ""}


def test_odd_text_in_every_place(alice, lab):
    folders = {name: alice.folder / f"{name} {ODD}" for name in ("work", "runs", "data", "images", "code")}
    folders["data"] = alice.folder / f"data:{ODD}"
    for folder in folders.values():
        folder.mkdir()
        shutil.chown(folder, alice.user)
    (folders["data"] / "file").write_text("bound")
    (folders["images"] / "i.sif").symlink_to(lab.image)
    (folders["code"] / "setup.py").write_text("def dask_setup(worker): worker.preloaded = True")
    scratch = alice.folder / f"scratch {ODD.replace('$HOME', '')}"
    settings = {
        "image": str(folders["images"] / "i.sif"),
        "runs_dir": str(folders["runs"]),
        "scratch": str(scratch),
        "bind": [str(folders["data"])],
        "preload": [str(folders["code"] / "setup.py")],
        "contain": True,
        "env": VALUES,
        "resources": {ODD: 2},
        "dask": {"mine": ODD, "distributed.comm.timeouts.connect": "77s"},
        "slurm": {"account": ODD, "options": ["--comment=a b $(touch pwned) %j,é"]},
    }
    (folders["work"] / "ibstack.yaml").write_text(json.dumps(settings, ensure_ascii=False))
    (folders["work"] / f"{ODD}.py").write_text(
        f"""if True:
        import json, os, sys, time, dask
        from distributed import Client, get_worker

        def facts():
            seen = [dask.config.get(key) for key in ("mine", "distributed.comm.timeouts.connect")]
            seen += [os.getcwd(), open({str(folders["data"] / "file")!r}).read()]
            return [{{name: os.environ[name] for name in {list(VALUES)}}}, *seen]

        def own():
            return [get_worker().preloaded, os.path.dirname(os.environ["TMPDIR"])]

        client = Client()
        everywhere = [facts(), client.run_on_scheduler(facts), client.submit(facts).result()]
        on_worker = client.submit(own, resources={{{ODD!r}: 2}}).result()
        with open(sys.argv[1], "w") as file:
            json.dump([everywhere, on_worker, sys.argv[2:]], file)
        while not os.path.exists("finish") and sys.argv[1] == "job.json":
            time.sleep(0.2)
        """
    )
    user = Session(lab, alice.user, folders["work"], alice.variables)
    arguments = [*VALUES.values(), "<scheduler>", "--help"]
    user.ibstack("run", "--detach", f"{ODD}.py", "job.json", *arguments)
    eventually(lambda: (folders["work"] / "job.json").exists() or user.status()["state"] == "failed", 120)
    user.ibstack("exec", "--", "python", f"{ODD}.py", "exec.json", *arguments)

    everywhere = [[VALUES, ODD, "77s", str(folders["work"]), "bound"]] * 3
    for name in ("job.json", "exec.json"):
        assert json.loads((folders["work"] / name).read_text()) == [everywhere, [True, str(scratch)], arguments]
    assert set(lab.jobs("%a")) == {ODD.lower()}  # Slurm itself keeps accounts in lower case
    assert "a b $(touch pwned) %j,é" in lab.jobs("%k")
    assert "Scheduler at" in user.ibstack("logs").stdout
    (folders["work"] / "finish").touch()
    lab.wait_until_empty(90)
    assert list(lab.folder.rglob("pwned")) == []
