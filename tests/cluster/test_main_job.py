"""Build, submit, connect, stop: as an ordinary user, on real Slurm and Apptainer."""

import json
import shutil
from pathlib import Path

import pytest

from tests.lab.accounts import REPOSITORY, home

TWO_NODES = ("--workers", "2", "--workers-per-node", "1", "--exclusive")


def test_main_job(alice, lab):
    shutil.copytree(REPOSITORY / "examples", alice.folder / "examples")
    submitted = alice.ibstack("submit", "--workers", "32", "--workers-per-node", "12", "--exclusive", "--wait")
    assert "32 workers ready in" in submitted.stdout
    assert all(stage in submitted.stdout for stage in ("queue", "container", "imports", "joining"))
    assert "TCP on ib0 (no RDMA: there is no RDMA device)" in submitted.stdout

    status = alice.status()
    assert (status["state"], status["workers"], status["protocol"]) == ("running", 32, "tls-ucx")
    assert sorted(node["workers"] for node in status["nodes"]) == [10, 11, 11]
    assert len({node["address"] for node in status["nodes"] if node["address"].startswith("198.19.0.")}) == 3
    assert Path(status["directory"]).stat().st_mode & 0o777 == 0o700

    clients = [alice.start("apptainer", "-q", "exec", lab.image, "python", "examples/scatter.py") for _ in range(3)]
    for client in clients:
        assert client.communicate(timeout=120) == ("Sum of 8 blocks: 28000000\n", "")
    assert "Scheduler at tls-ucx://198.19.0." in alice.ibstack("logs").stdout

    alice.ibstack("stop")
    assert lab.jobs() == []
    assert alice.status()["state"] == "stopped"
    assert alice.ibstack("logs", "--errors").stdout == ""
    assert list((alice.folder / ".scratch").iterdir()) == []
    assert lab.processes("ibstack.runtime") == []


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["tcp", "tls", "ucx"])
def test_stock_dask_joins_through_the_scheduler_file(alice, protocol):
    submitted = alice.ibstack("submit", *TWO_NODES, "--protocol", protocol, "--wait")
    assert ("no authentication" in submitted.stderr) == (protocol != "tls")
    file = Path(alice.status()["directory"], "scheduler.json")
    alice.write(
        "stock.py",
        f"""
        import subprocess, numpy
        from distributed import Client
        extra = subprocess.Popen(["dask", "worker", "--scheduler-file", "{file}", "--no-nanny", "--interface", "ib0"])
        with Client(scheduler_file="{file}") as client:
            client.wait_for_workers(3, timeout=90)
            data = client.scatter(numpy.ones(10**6), direct=True, broadcast=True)
            print(client.submit(numpy.sum, data).result(), client.scheduler.address.split(":")[0])
        extra.kill()
        """,
    )
    assert alice.ibstack("exec", "--", "python", "stock.py").stdout.split() == ["1000000.0", protocol]


@pytest.mark.parametrize("contain", ["--contain", pytest.param("--no-contain", marks=pytest.mark.slow)])
def test_workers_have_the_users_variables_but_not_the_hosts_software(alice, lab, contain):
    data = lab.session().write("a folder, with: oddities/numbers.txt", "42").parent
    alice.write("helpers.py", "def answer(): return 42")
    alice.write("random.py", "raise SystemExit('the working folder shadowed the standard library')")
    alice.write("ucx.conf", "UCX_LOG_LEVEL=debug\n")
    alice.write("leak/numpy.py", "raise SystemExit('PYTHONPATH leaked')")
    personal = home(alice.user) / f".config/dask/mine-{alice.folder.name}.yaml"
    personal.parent.mkdir(parents=True, exist_ok=True)
    personal.write_text("from-file: true\n")
    shell = {"UCX_TLS": "rc", "DASK_FROM_SHELL": "True", "OMP_NUM_THREADS": "64", "APPTAINERENV_LEAK": "1"}
    shell |= {"SBATCH_ARRAY_INX": "0-7", "SLURM_MEM_PER_CPU": "1", "SQUEUE_PARTITION": "urgent"}
    alice.write(
        "probe.py",
        f"""
        import json, os, resource, dask
        from distributed import Client, get_worker

        def configured():
            return [dask.config.get(key, None) for key in ("from-file", "from-shell")]

        def facts(dask_worker):
            import numpy, helpers, dask.array, random
            return {{
                "draws": [numpy.random.random(), float(dask.array.random.random(1).compute(scheduler="sync")[0])],
                "same": [helpers.answer(), open({str(data)!r} + "/numbers.txt").read(), hash("text")],
                "configured": configured(),
                "leak": os.environ.get("LEAK"),
                "env": [os.environ[name] for name in ("UCX_TLS", "OMP_NUM_THREADS", "FROM_PROLOGUE")],
                "limit": dask_worker.memory_manager.memory_limit,
                "files": len(set(resource.getrlimit(resource.RLIMIT_NOFILE))),
                "scratch": oct(os.stat(os.environ["TMPDIR"]).st_mode)[-3:],
            }}

        print(json.dumps([configured(), os.environ["UCX_TLS"], *Client().run(facts).values()]))
        """,
    )
    try:
        options = [
            "--workers",
            "3",
            "--memory-per-worker",
            "1GB",
            "--bind",
            data,
            "--prologue",
            "export FROM_PROLOGUE=yes",
        ]
        alice.run(
            "bash", "-c", 'ulimit -Sn 256; exec "$@"', "-", "ibstack", "submit", "--wait", contain, *options, env=shell
        )
        result = alice.ibstack(
            "exec", "--", "python", "-P", "probe.py", env=shell | {"APPTAINERENV_PYTHONPATH": "leak"}
        )
    finally:
        personal.unlink()
    configured, client_transports, *workers = json.loads(result.stdout)
    # --contain hides the home folder, and so the file.
    assert configured == [None if contain == "--contain" else True, True]
    assert client_transports == "sm,self"
    assert len({draw for worker in workers for draw in worker.pop("draws")}) == 6
    assert workers[0] == workers[1] == workers[2]
    assert workers[0].pop("same")[:2] == [42, "42"]
    assert workers[0] == {
        "configured": configured,
        "leak": None,
        "env": ["sm,self", "1", "yes"],
        "limit": 10**9,
        "files": 1,
        "scratch": "700",
    }
    assert "DEBUG" not in alice.all_logs()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["--image", "absent"], {}, "there is no image absent"),
        (["--image", "/etc/passwd"], {}, "/etc/passwd"),
        (["--bind", "/absent"], {}, "/absent does not exist"),
        (["--set", "slurm.options=--no-such-option"], {}, "unrecognized option"),
        ([], {"PATH": "/usr/bin"}, "neither apptainer nor singularity"),
    ],
)
def test_bad_input_gets_one_error_and_leaves_nothing(alice, lab, words, env, message):
    program = alice.run("which", "ibstack").stdout.strip()
    result = alice.run(program, "submit", *words, env=env, check=False)
    assert result.returncode == 2
    assert message in result.stderr
    assert (result.stderr.count("Error:"), result.stderr.count("Hint:"), result.stdout) == (1, 1, "")
    assert "Traceback" not in result.stderr
    lab.wait_until_empty(15)
    assert list(alice.folder.glob(".home/runs/*")) == []
