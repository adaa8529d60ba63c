"""Status, exit status and logs agree with what happened."""

import signal

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import Computation, assert_nothing_is_left, nodes


@pytest.mark.slow
def test_a_script_that_raises_fails_its_run_and_leaves_its_traceback(alice):
    script = """
        import dask.datasets, distributed
        with distributed.Client():
            print(len(dask.datasets.timeseries(end="2000-01-03").shuffle("id").persist()))
        raise ValueError("bad year")
    """
    result = alice.ibstack("run", "--workers", "2", alice.write("crash.py", script), check=False)
    assert (result.returncode, result.stdout, "ValueError: bad year" in result.stderr) == (1, "172800\n", True)
    status = alice.status()
    assert (status["state"], status["reason"]) == ("failed", "client 0 exited with status 1")
    assert any("ibstack logs --role clients" in note for note in status["notes"])
    assert "client-0| 172800\n" in alice.ibstack("logs", "--role", "clients").stdout
    errors = alice.ibstack("logs", "--errors").stdout.splitlines()
    assert errors[-2:] == ["client-0| ValueError: bad year", "client-0| ibstack: the script exited with status 1"]
    assert all(line.startswith("client-0| ") for line in errors)


def test_stop_during_a_slow_sbatch_leaves_nothing_queued(alice):
    script = """#!/bin/bash
        case "$*" in *workers.sbatch*) touch waiting; while [ ! -e go ]; do sleep 0.1; done ;; esac
        exec sbatch --hold "$@"
    """
    with alice.start(
        "ibstack", "submit", "--set", f"slurm.submit_command={alice.write('slow', script, 0o755)}"
    ) as submit:
        eventually((alice.folder / "waiting").exists)
        alice.ibstack("stop")
        alice.write("go", "")
        output, errors = submit.communicate(timeout=60)
    assert (submit.returncode, output) == (1, "")
    assert "you stopped it, before all of its jobs were queued" in errors
    assert_nothing_is_left(alice, 10)


@pytest.mark.slow
@pytest.mark.parametrize("joining", ["ibstack.connect()", "distributed.Client()"])
def test_a_waiting_client_hears_why_its_run_has_failed(alice, joining):
    status = alice.submit("--workers", "2", "--workers-per-node", "1", "--set", "slurm.options=-wn2")
    assert [(node["host"], node["workers"]) for node in status["nodes"]] == [("n2", 2)]
    code = f"""if True:
        import distributed, ibstack, time
        with {joining} as client:
            future = client.submit(time.sleep, 600)
            print("waiting", flush=True)
            future.result()
    """
    with alice.start("ibstack", "exec", "--", "python", "-c", code) as client:
        assert client.stdout.readline() == "waiting\n"
        faults.runtimes(alice, "scheduler")[0].kill()
        errors = client.communicate(timeout=120)[1]
    assert "was killed (signal 9)" in errors.rpartition("CancelledError")[2]
    assert "Failed to reconnect" not in errors


@pytest.mark.slow
def test_a_frozen_node_is_replaced(alice):
    alice.submit(*nodes(2), "--dask", "distributed.comm.timeouts.tcp=15s")
    computation = Computation(alice)
    faults.signal_job(faults.runtimes(alice, "agent")[0], signal.SIGSTOP)
    assert "fell silent" in faults.wait_for_note(alice, "replacing it (1 of 3)")
    computation.assert_right()
    alice.ibstack("stop")
    assert_nothing_is_left(alice)
