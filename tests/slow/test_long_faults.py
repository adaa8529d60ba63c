"""Faults that take a minute or more to play out, and rarer ones."""

import json
import re
import shutil
import signal

import pytest

from tests.cluster import conftest as cluster_tier
from tests.lab import faults
from tests.lab.cluster import eventually, running_cluster
from tests.lab.faults import Computation, assert_nothing_is_left, nodes

lab, alice = cluster_tier.lab, cluster_tier.alice


def test_workers_retire_in_turn_before_the_time_limit(alice, lab):
    alice.submit(*nodes(3), "--time", "2m")  # With one minute, a slow client could join after the first has left.
    sizes = alice.client("""
        held = [client.scatter(10**i, workers=[worker]) for i, worker in enumerate(client.nthreads())]
        sizes = [3]
        while sizes[-1] > 1:
            if (size := len(client.nthreads())) != sizes[-1]:
                sizes.append(size)
            time.sleep(0.1)
        answer([sizes, sum(client.gather(held))])
    """)
    assert sizes == [[3, 2, 1], 111]
    assert_nothing_is_left(alice)
    status = alice.status()
    assert (status["state"], status["reason"]) == ("stopped", "the worker jobs reached their time limit")
    assert status["notes"] == ["Raise time, or set renew."]
    states = lab.root.run("squeue", "-h", "--states=all", "--format=%j %T").stdout
    assert set(re.findall(rf"{status['name']}\.\S+ (\w+)", states)) == {"COMPLETED"}


@pytest.mark.parametrize("renewal", [["--renew"], ["--adapt", "4:4"]], ids=["renew", "adapt"])
def test_computation_that_outlasts_several_worker_jobs(alice, renewal):
    """With no failure allowed, one task that died with its job would raise KilledWorker."""
    alice.submit(*nodes(1, 4), "--time", "1m", *renewal, "--dask", "distributed.scheduler.allowed-failures=0")
    code = "answer(client.submit(sum, client.map(lambda i: time.sleep(1) or i, range(480))).result())"
    assert alice.client(code, timeout=400) == sum(range(480))
    assert len(list(faults.run_directory(alice).glob("logs/workers-*"))) >= 3


def test_run_ends_before_the_schedulers_own_limit(alice):
    alice.submit("--time", "1m", "--renew", "--set", "scheduler.time=2m")
    computation = Computation(alice)
    assert_nothing_is_left(alice, 150)
    assert computation.finish() is None
    assert alice.status()["reason"] == "the scheduler's job reached its time limit"


def test_node_that_falls_silent_is_replaced(alice, lab):
    """No connection is closed, and Slurm notices nothing."""
    node = alice.submit(*nodes(2))["nodes"][0]["host"]
    computation = Computation(alice)
    with faults.unplugged(lab, node):
        assert f"on {node}" in faults.wait_for_note(alice, "replacing it (1 of 3)", 200)
        eventually(lambda: node not in faults.jobs(alice, "workers").values())
    faults.wait_for_workers(alice, 2)
    computation.assert_right()


def test_workers_end_the_run_when_the_schedulers_whole_job_freezes(alice):
    faults.occupy(alice, 2)
    alice.submit(*nodes(2), "--min-workers", "1", "--set", "scheduler.grace=10s")
    faults.signal_job(faults.runtimes(alice, "scheduler")[0], signal.SIGSTOP)
    assert_nothing_is_left(alice)
    status = alice.status()
    assert status["state"] == "failed"
    assert "froze" in status["reason"]


def test_scheduler_that_loses_its_node(alice, lab):
    alice.submit(*nodes(2))
    with faults.node_down(lab, *faults.jobs(alice, "scheduler").values()):
        eventually(lambda: not faults.jobs(alice, "workers"))
    assert_nothing_is_left(alice)
    status = alice.status()
    assert status["state"] == "failed"
    assert "lost its node" in status["reason"]


def test_job_that_slurm_cannot_launch(alice):
    alice.ibstack("submit", "--set", "slurm.options=--hold")
    eventually(lambda: faults.read_state(alice))
    shutil.rmtree(faults.run_directory(alice) / "logs")
    alice.run("scontrol", "release", *faults.jobs(alice, "workers", "PENDING"))
    assert_nothing_is_left(alice)
    assert re.search(r"on n\d could not open its log", alice.status()["reason"])


def test_workers_that_never_join(alice):
    alice.write("hang.py", "import time\ndef dask_setup(worker): time.sleep(600)")
    result = alice.ibstack("submit", "--wait", "--preload", "hang.py", "--startup-timeout", "30s", check=False)
    assert "was not ready within 30s (startup_timeout)" in result.stderr
    assert_nothing_is_left(alice)


def test_killed_fork_server_leaves_no_process(alice):
    alice.submit("--max-replacements", "0")
    alice.client("answer(client.run(lambda: __import__('subprocess').Popen(['tail', '-F', os.getcwd() + '/x']).pid))")
    faults.runtimes(alice, "agent")[0].children()[0].kill()
    assert_nothing_is_left(alice)
    assert "the fork server died" in alice.status()["reason"]


@pytest.mark.parametrize("how", ["scale", "adapt"])
def test_new_jobs_that_crash_are_not_submitted_for_ever(alice, how):
    growth = ["--adapt", "1:2"] if how == "adapt" else []
    alice.submit(*nodes(1), *growth, "--prologue", "test ! -e broken", "--max-replacements", "1")
    alice.write("broken", "")
    if how == "scale":
        result = alice.ibstack("scale", "2", "--wait", check=False)
        assert result.returncode == 1
        assert "will have only 1 of 2 workers" in result.stderr
        assert "failed in its prologue" in result.stderr
    else:
        alice.client("backlog = client.map(time.sleep, [1] * 500, pure=False); time.sleep(25); answer(0)")
    assert len(list(faults.run_directory(alice).glob("logs/workers-*"))) == 3
    assert alice.status()["workers"] == 1


def test_job_whose_sbatch_lost_its_answer_is_cancelled(alice):
    script = """#!/bin/bash
        if [ "$HOSTNAME" = login ]; then exec sbatch "$@"; fi
        sbatch --hold "$@" >/dev/null
        echo "sbatch: error: Socket timed out on send/recv operation" >&2
        exit 1
    """
    alice.submit("--set", f"slurm.submit_command={alice.write('wrapper', script, 0o755)}")
    assert "try again when `sinfo` works" in alice.ibstack("scale", "2", check=False).stderr
    assert "PENDING" in alice.run("squeue", "--format=%T").stdout
    eventually(lambda: not faults.jobs(alice, "workers", "PENDING"))
    assert alice.status()["workers"] == 1


def test_site_that_forbids_submitting_from_compute_nodes_gets_a_hint(alice):
    script = """#!/bin/bash
        if [ "$HOSTNAME" = login ]; then exec sbatch "$@"; fi
        echo "sbatch: error: Batch job submission failed: Access/permission denied" >&2
        exit 1
    """
    alice.submit("--set", f"slurm.submit_command={alice.write('wrapper', script, 0o755)}")
    refused = alice.ibstack("scale", "2", check=False)
    assert refused.returncode == 1
    assert "permission denied" in refused.stderr
    assert "set slurm.submit_command: ssh LOGIN sbatch" in refused.stderr
    assert alice.status()["expected_workers"] == 1


def test_a_dependency_given_to_the_scheduler_holds_the_whole_run(alice):
    other = faults.occupy(alice, 1)
    alice.ibstack("submit", "--set", f"scheduler.options=--dependency=afterany:{other}")
    eventually(lambda: alice.lab.jobs("%r").count("Dependency") == 2)
    alice.run("scancel", other)
    faults.wait_for_workers(alice, 1)


def test_run_of_another_cluster_with_the_same_home_is_left_alone(alice, image):
    alice.submit()
    with running_cluster(image, NODES=1) as other:
        elsewhere = other.session()
        elsewhere.variables = alice.variables
        assert json.loads(elsewhere.ibstack("status", "--json").stdout)["state"] == "running"
    assert alice.client("answer(client.submit(abs, -1).result())") == 1


def test_workers_would_wait_for_slurms_next_pass_without_the_release(image):
    """The other half of tests/cluster/test_odd_site.py's proof: it is the scheduler's scontrol that starts them."""
    with running_cluster(image, SCHEDULER_PARAMETERS="sched_interval=86400,bf_interval=10800") as lab:
        alice = lab.session()
        alice.ibstack("submit", "--set", "scheduler.options=--hold", "--set", "slurm.control_command=true")
        alice.run("scontrol", "release", *faults.jobs(alice, "scheduler", "PENDING"))
        eventually(lambda: faults.read_state(alice))
        with pytest.raises(AssertionError, match="after 20 s"):
            eventually(lambda: faults.jobs(alice, "workers"), 20)


def test_login_node_that_cannot_reach_the_scheduler(alice, lab):
    closed = ["prohibit", "198.19.0.0/25"]
    lab.root.run("ip", "route", "add", *closed)
    try:
        assert alice.submit()["workers"] == 1
        alice.ibstack("scale", "2", "--wait")
        assert "run the client as a job" in alice.run(*alice.client_words(""), check=False).stderr
        as_a_job = alice.run("srun", "--mem=1000", *alice.client_words("answer(client.submit(abs, -1).result())"))
        assert as_a_job.stdout == "1\n"
        alice.ibstack("stop")
    finally:
        lab.root.run("ip", "route", "delete", *closed)
    assert_nothing_is_left(alice)


def test_scratch_that_is_unwritable_or_in_memory(alice):
    result = alice.ibstack("submit", "--wait", "--scratch", "/usr/share", check=False)
    assert re.search(r"on n\d failed while making its scratch folder(.|\n)*Permission denied", result.stderr)
    assert_nothing_is_left(alice)
    assert (
        "The scratch folder is in memory (tmpfs)" in alice.ibstack("submit", "--wait", "--scratch", "/dev/shm").stderr
    )


def test_dashboard_on_every_address_or_off(alice):
    alice.submit("--dashboard", ":0")
    route = json.loads(alice.ibstack("dashboard", "--json").stdout)
    assert route["tunnel"] == []
    fetch = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=20).status)"
    assert alice.run("/usr/bin/python3", "-c", fetch, route["url"]).stdout == "200\n"
    alice.ibstack("stop")
    alice.submit("--dashboard", "off")
    assert "has its dashboard off" in alice.ibstack("dashboard", check=False).stderr


def test_under_renew_a_long_task_finishes_and_an_endless_one_is_an_error(alice):
    """The long task does not fit the rest of the first job, but fits a new one that takes half a minute to start."""
    alice.submit(*nodes(1, 2), "--time", "2m", "--renew")
    code = """
        endless = client.submit(time.sleep, 600, key="endless")
        time.sleep(max(ibstack.Cluster.attach().status().created + 50 - time.time(), 0))
        answer([client.submit(lambda: time.sleep(80) or "done").result(), str(endless.exception())])
    """
    result, error = alice.client(code, timeout=400)
    assert result == "done"
    assert "Task 'endless' does not fit a worker job of 2m" in error


def test_the_last_job_works_until_just_before_its_limit(alice):
    created = alice.submit("--time", "1m")["created"]
    code = f"""
        time.sleep(max({created} + 44 - time.time(), 0))
        answer(client.submit(lambda: time.sleep(8) or 1).result())
    """
    assert alice.client(code) == 1
