"""Workers, agents and nodes die, and the computation still ends right."""

import re

import psutil
import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import Computation, assert_nothing_is_left, nodes


def test_killed_and_swollen_workers_are_restarted(alice):
    alice.submit("--workers", "2", "--memory-per-worker", "600MB")
    computation = Computation(alice)
    faults.workers(alice)[0].kill()
    computation.assert_right()
    result = alice.client("""
        def swell_once():
            if not os.path.exists("swollen"):
                open("swollen", "w").close()
                ballast = b"x" * 700_000_000
                time.sleep(60)
            return "done"

        answer(client.submit(swell_once).result())
    """)
    assert result == "done"
    eventually(lambda: faults.wait_for_workers(alice, 2)["nodes"][0]["restarts"] == 2)
    errors = alice.ibstack("logs", "--errors").stdout
    assert "died of signal 9 (Killed); restarting it" in errors
    assert re.search(r"was killed because it used \S+ MiB, near or over its memory limit; restarting it", errors)


@pytest.mark.slow
def test_crash_loop_stops_with_its_cause(alice):
    alice.write("crash.py", "import os\ndef dask_setup(worker): os.abort()")
    result = alice.ibstack("submit", "--wait", "--set", "preload=crash.py", check=False)
    assert re.search(r"on n\d failed: worker \S+ died 5 times in a row; it died of signal 6", result.stderr)
    assert_nothing_is_left(alice)


@pytest.mark.slow
def test_lost_nodes_are_replaced_until_too_many_fail_in_a_row(alice, lab):
    alice.submit(*nodes(2), "--set", "max_replacements=2", "--prologue", "test ! -e broken")
    alice.client("client.run(lambda: __import__('subprocess').Popen(['sleep', '600']).pid); answer(0)")
    computation = Computation(alice)

    agent = faults.runtimes(alice, "agent")[0]
    family = faults.job_script(agent).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    agent.kill()
    assert "its agent died of signal 9" in faults.wait_for_note(alice, "replacing it (1 of 2)")
    assert psutil.wait_procs(family, 30)[1] == []
    faults.wait_for_workers(alice, 2)

    node = max(faults.jobs(alice, "workers").items())[1]
    faults.preempt(alice, node)
    faults.wait_for_note(alice, f"on {node} was pre-empted; replacing it.")
    faults.wait_for_workers(alice, 2)

    node = min(faults.jobs(alice, "workers").items())[1]
    with faults.node_down(lab, node):
        faults.wait_for_note(alice, f"on {node} lost its node; replacing it")
    faults.wait_for_workers(alice, 2)
    computation.assert_right()

    alice.write("broken", "")
    for agent in faults.runtimes(alice, "agent"):
        agent.kill()
    assert_nothing_is_left(alice)
    status = alice.status()
    assert status["state"] == "failed"
    assert "failed in its prologue" in status["reason"]
    assert "not replacing it (max_replacements)" in alice.all_logs()


def test_renew_carries_data_and_work_past_the_time_limit(alice):
    alice.submit(*nodes(1, 2), "--renew", "--set", "retire_before=25s")
    (first,) = faults.jobs(alice, "workers")
    # Scattered data cannot be computed again, so it has to be handed over.
    alice.client("client.publish_dataset(numbers=client.scatter(list(range(10)))); answer(0)")
    computation = Computation(alice)
    # Renewal is due at once. The tasks that are running cannot end, so the limit cuts them off.
    alice.lab.slurm.set_time_left(first, 30)
    eventually(lambda: first not in faults.jobs(alice, "workers"), 120)
    computation.assert_right()
    assert alice.client("answer(sum(client.gather(client.get_dataset('numbers'))))") == 45
    assert "JobState=COMPLETED" in alice.run("scontrol", "show", "job", first).stdout
    assert not re.search("ERROR|Traceback|slurmstepd", alice.ibstack("logs").stdout)


def test_workers_that_join_after_their_jobs_retirement_has_begun_still_retire(alice):
    gate = 'if [ -n "$SLURM_ARRAY_TASK_ID" ]; then until [ -e go ]; do sleep 0.2; done; fi'
    alice.ibstack("submit", "--renew", "--set", "retire_before=5m", "--prologue", gate)
    (first,) = eventually(lambda: faults.jobs(alice, "workers"))
    alice.lab.slurm.set_time_left(first, 240)
    eventually(lambda: f"Retiring worker job {first}" in alice.all_logs())
    alice.write("go", "")
    eventually(lambda: "JobState=COMPLETED" in alice.run("scontrol", "show", "job", first).stdout)
    faults.wait_for_workers(alice, 1)
