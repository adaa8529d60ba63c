"""Whatever becomes of the scheduler, no job stays, and status says why."""

import signal

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes


def submit_with_a_pending_job(session, *options):
    faults.occupy(session, 2)
    status = session.submit(*nodes(2), "--min-workers", "1", *options)
    assert len(faults.jobs(session, "workers", "PENDING")) == 1
    return status


def assert_failed(session, reason):
    status = session.status()
    assert status["state"] == "failed"
    assert reason in status["reason"]


def test_killed_scheduler(alice):
    submit_with_a_pending_job(alice)
    faults.runtimes(alice, "scheduler")[0].kill()
    assert_nothing_is_left(alice)
    assert_failed(alice, "was killed (signal 9)")
    late = alice.run(*alice.client_words(""), check=False)
    assert "was killed (signal 9)" in late.stderr


@pytest.mark.slow
def test_workers_cancel_the_pending_ones_when_the_schedulers_script_is_killed(alice):
    submit_with_a_pending_job(alice, "--set", "slurm.options=--nodelist=n4", "--set", "scheduler.options=-wn3")
    faults.job_script(faults.runtimes(alice, "scheduler")[0]).kill()
    assert_nothing_is_left(alice)
    assert_failed(alice, "the scheduler's job was killed")


@pytest.mark.slow
def test_preempted_scheduler_is_a_failure(alice):
    alice.submit(*nodes(1))
    (node,) = faults.jobs(alice, "scheduler").values()
    faults.preempt(alice, node)
    assert_nothing_is_left(alice)
    assert_failed(alice, f"the scheduler's job on {node} was pre-empted")


@pytest.mark.slow
def test_first_task_cancels_all_when_the_scheduler_is_cancelled_while_pending(alice):
    faults.occupy(alice, 3)
    alice.ibstack("submit", *nodes(3), "--set", "scheduler.options=--hold")
    (scheduler,) = faults.jobs(alice, "scheduler", "PENDING")
    # A node is free, but the workers leave it alone while the scheduler is pending.
    eventually(lambda: alice.lab.jobs("%r").count("Dependency") == 3)
    assert "you have put it on hold" in alice.status()["reason"]
    alice.run("scancel", scheduler)
    assert_nothing_is_left(alice)
    assert len(list(faults.run_directory(alice).glob("logs/*"))) == 1
    assert_failed(alice, "cancelled before it started")


def test_next_command_cancels_all_when_no_task_runs(alice):
    faults.occupy(alice, 4)
    alice.ibstack("submit", *nodes(2))
    alice.run("scancel", *faults.jobs(alice, "scheduler", "PENDING"))
    assert len(faults.jobs(alice, "workers", "PENDING")) == 2
    alice.ibstack("logs")
    assert faults.leftovers(alice) == []
    assert_failed(alice, "cancelled before it started")


def test_scheduler_that_never_comes_up(alice):
    alice.ibstack("submit", *nodes(2), "--prologue", "sleep 600", "--set", "startup_timeout=5s")
    assert_nothing_is_left(alice)
    assert_failed(alice, "did not come up within 5 s (startup_timeout)")


@pytest.mark.slow
def test_frozen_scheduler(alice):
    submit_with_a_pending_job(alice, "--set", "scheduler.grace=10s")
    faults.runtimes(alice, "scheduler")[0].send_signal(signal.SIGSTOP)
    assert_nothing_is_left(alice)
    assert_failed(alice, "froze: it gave no sign for 10 s")
