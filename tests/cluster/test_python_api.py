"""`exec` for people, and ibstack.Cluster in a container."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.lab.accounts import REPOSITORY, TOOLS

pytestmark = pytest.mark.slow


def host_python(session, code, program=TOOLS / "host/bin/python", **options):
    script = session.write("host_side.py", code)
    return json.loads(session.run(program, script, **options).stdout.splitlines()[-1])


def test_the_image_serves_a_shell_python_and_jupyter(alice, lab):
    name = alice.submit("--workers", "2")["name"]

    shell = alice.ibstack("exec", input="echo $IBSTACK_RUN; command -v sbatch; exit 3", check=False)
    assert (shell.returncode, shell.stdout) == (3, f"{alice.status()['directory']}\n")

    prompt = alice.run("script", "--quiet", "--command", "ibstack exec", "/dev/null", input="exit\n").stdout
    assert f"({name}) " in prompt

    # On the host. The tests' own Dask is not locked to the image's, so it may be one that has to be refused.
    code = "import ibstack; print(ibstack.Cluster.attach().connect().submit(sum, [40, 2]).result())"
    on_host = alice.run(sys.executable, "-c", code, env={"PYTHONPATH": REPOSITORY}, check=False)
    there = json.loads(Path(alice.status()["directory"], "run.json").read_text())["versions"]
    same = there["distributed"] == version("distributed") and there["python"].startswith(f"3.{sys.version_info[1]}.")
    assert on_host.stdout == "42\n" if same else "versions differ" in on_host.stderr, on_host.stderr

    # The image has no Slurm, and yet a run can be watched, resized and used from it.
    inside = alice.write(
        "inside.py",
        """
        import ibstack
        cluster = ibstack.Cluster.attach()
        cluster.scale(3)
        with cluster.connect(timeout="2m") as client:
            print(cluster.name, cluster.status().state, len(client.nthreads()))
        try:
            ibstack.Cluster()
        except ibstack.InputError as error:
            print(error)
        """,
    )
    first, *refusal = alice.ibstack("exec", "python", inside).stdout.splitlines()
    assert first == f"{name} running 3"
    assert "outside any container" in " ".join(refusal)

    typed = "from distributed import Client\nClient().submit(sum, [40, 2]).result()\n"
    own = f"IPYTHONDIR={alice.folder}/.ipython"
    assert "Out[2]: 42" in alice.ibstack("exec", "env", own, "ipython", "--simple-prompt", input=typed).stdout

    data = {"JUPYTER_DATA_DIR": alice.folder / "jupyter", "PYTHONPATH": REPOSITORY}
    alice.ibstack("exec", "--install-kernel", env=data)
    replies = host_python(
        alice,
        f"""
        import atexit, json, time
        from jupyter_client.manager import start_new_kernel
        manager, kernel = start_new_kernel(kernel_name="ibstack", startup_timeout=90)

        def reply():
            while (message := kernel.get_shell_msg(timeout=60))["msg_type"] != "execute_reply":
                pass
            content = message["content"]
            return content.get("ename") or content["user_expressions"]["it"]["data"]["text/plain"]

        atexit.register(lambda: manager.has_kernel and manager.shutdown_kernel(now=True))
        # Short sleeps: a signal that comes just before a long one, or to another thread, would not end it.
        kernel.execute("import time; print('asleep', flush=True); [time.sleep(0.1) for _ in range(6000)]")
        while kernel.get_iopub_msg(timeout=60)["msg_type"] != "stream":
            pass
        manager.interrupt_kernel()
        replies = [reply()]
        time.sleep(1)  # a kernel passes over requests that come right after an error
        kernel.execute({typed!r}, user_expressions={{"it": "_"}})
        replies.append(reply())
        manager.shutdown_kernel()
        print(json.dumps(replies))
        """,
        program=sys.executable,
        env=data,
    )
    assert replies == ["KeyboardInterrupt", "42"]
    assert lab.processes("ipykernel_launcher") == []
