"""`ibstack run`, in the foreground and as jobs."""

import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.cluster import eventually

WAITS = """
    import sys, time
    from distributed import Client
    print(Client().submit(sum, [40, 2]).result())
    sys.exit(int(input()))
"""


def assert_stopped(session, state="stopped"):
    assert session.lab.jobs() == []
    assert session.status()["state"] == state


def test_output_is_streamed_and_the_status_is_the_scripts(alice, lab):
    script = lab.session().write("elsewhere.py", WAITS)
    with alice.start("ibstack", "run", "--workers", "2", script, "--workers", "-h", stdin=-1) as process:
        assert process.stdout.readline() == "42\n"
        output, errors = process.communicate("7\n", timeout=90)
    assert (process.returncode, output) == (7, "")
    assert "2 workers ready" in errors
    assert not {"\x1b", "\r"} & set(errors)
    assert_stopped(alice, "failed")


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_a_signal_stops_the_client_and_the_cluster(alice, lab, number):
    alice.write("waits.py", WAITS)
    # SIGINT finds the script running, and SIGHUP the jobs still in the queue.
    held = [] if number == signal.SIGINT else ["--set", "slurm.options=--begin=now+1hour"]
    with alice.start("ibstack", "run", *held, "waits.py", stdin=-1) as process:
        if held:
            eventually(lambda: "Submitted" in process.stderr.readline())
        else:
            assert process.stdout.readline() == "42\n"
        (own,) = psutil.Process(process.pid).children()  # the first only enters the lab
        own.send_signal(number)
        process.wait(60)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + number
    assert_stopped(alice)
    assert lab.processes("waits.py") == []


@pytest.mark.slow
def test_several_clients_scatter_at_once(alice):
    shutil.copytree(REPOSITORY / "examples", alice.folder / "examples")
    result = alice.ibstack("run", "--workers", "4", "--clients", "3", "examples/scatter.py")
    assert result.stdout == "Sum of 8 blocks: 28000000\n" * 3
    assert_stopped(alice)


@contextmanager
def compute_network_closed(lab):
    """To the lab's login node. Slurm's own traffic is on eth0."""
    lab.root.run("ip", "route", "add", "prohibit", "198.19.0.0/25")
    try:
        yield
    finally:
        lab.root.run("ip", "route", "del", "prohibit", "198.19.0.0/25")


@pytest.mark.slow
def test_detached_clients_work_where_the_login_node_cannot_reach_the_scheduler(alice, lab):
    alice.write(
        "part.py",
        """
        import os, sys, time
        from distributed import Client
        index, count = os.environ["IBSTACK_CLIENT_INDEX"], os.environ["IBSTACK_CLIENT_COUNT"]
        print("client", index, "of", count, Client().submit(str.upper, sys.argv[1]).result())
        while not os.path.exists("finish"):
            time.sleep(0.2)
        """,
    )
    with compute_network_closed(lab):
        alice.ibstack("run", "--detach", "--clients", "2", "--workers", "2", "part.py", "a b")
        eventually(lambda: alice.status()["clients"] == 2, 120)
        refused = alice.ibstack("exec", "true", check=False)
        assert (refused.returncode, "ibstack run --detach" in refused.stderr) == (1, True)
        alice.write("finish", "")
        lab.wait_until_empty(90)
    logs = alice.ibstack("logs", "--role", "clients").stdout
    assert "client 0 of 2 A B" in logs
    assert "client 1 of 2 A B" in logs
    assert (alice.status()["state"], alice.status()["reason"]) == ("stopped", "its 2 clients finished")


def test_a_detached_client_that_fails_ends_the_run_and_says_so(alice, lab):
    alice.write("fails", "#!/bin/bash\nexit 5\n", 0o755)
    alice.ibstack("run", "--detach", "fails")
    lab.wait_until_empty(120)
    status = alice.status()
    assert status["state"] == "failed"
    assert "client 0" in status["reason"]
    assert "status 5" in status["reason"], alice.all_logs()
