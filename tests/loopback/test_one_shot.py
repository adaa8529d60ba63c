"""`ibstack run`, in the foreground and as jobs."""

import shutil
import signal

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
    held = [] if number == signal.SIGINT else ["--set", "slurm.options=--begin=now+3600"]
    with alice.start("ibstack", "run", *held, "waits.py", stdin=-1) as process:
        if held:
            eventually(lambda: "Submitted" in process.stderr.readline())
        else:
            assert process.stdout.readline() == "42\n"
        process.send_signal(number)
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


def test_a_detached_client_that_fails_ends_the_run_and_says_so(alice, lab):
    alice.write("fails", "#!/bin/bash\nexit 5\n", 0o755)
    alice.ibstack("run", "--detach", "fails")
    lab.wait_until_empty(120)
    status = alice.status()
    assert status["state"] == "failed"
    assert "client 0" in status["reason"]
    assert "status 5" in status["reason"], alice.all_logs()
