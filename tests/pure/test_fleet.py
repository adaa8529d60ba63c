"""Decisions about worker jobs, retirement and restarts, with a fake clock and no Slurm."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.core.errors import IbstackError, SlurmDown
from ibstack.core.run.files import Exit, Failure
from ibstack.core.slurm.site import Association, Quota, Site
from ibstack.runtime.agent.restarts import LIFETIME_OVER, Slot, after_death
from ibstack.runtime.scheduler.retirement_rules import Interruption, JobTimeLeft, after_interruption, must_stay
from ibstack.runtime.scheduler.worker_jobs import FinalMessages
from tests.pure.simulation import Simulation, planned


def running(**settings):
    run = Simulation(**settings)
    run.until(lambda: run.fleet.ready_at)
    return run


def test_workers_retire_in_turn_before_the_time_limit():
    run = Simulation(workers=3, time=60).run(100)
    assert run.sizes == [0, 3, 2, 1, 0]
    assert 30 < run.retirements[0] < run.retirements[-1] <= 42
    assert (run.ending.state, run.ending.reason_code) == ("stopped", "time-limit")
    assert run.ending.hint == "raise time, or set renew."
    assert run.states() == ["COMPLETED"] * 3


def test_renewal_never_leaves_the_run_short():
    run = running(workers=2, time=60, renew=True).run(600)
    assert (run.ending, min(run.sizes[1:])) == (None, 2)
    assert len(run.jobs) > 20
    assert set(run.states()[:-4]) == {"COMPLETED"}


def test_adapt_replaces_expired_jobs_while_the_load_needs_them():
    run = Simulation(adapt=(0, 2), workers=0, time=60)
    run.demand = 2
    assert run.run(200).ending is None
    assert len(run.jobs) >= 8
    run.demand = 0
    assert (run.run(300).ending, run.workers) == (None, 0)


def test_run_ends_before_the_schedulers_own_limit():
    run = running(time=60, renew=True)
    run.fleet.scheduler_deadline = run.now + 200
    run.run(300)
    assert run.ending.reason == "the scheduler's job reached its time limit"
    assert 0 < run.fleet.scheduler_deadline - run.now < 10


def test_idle_run_ends_only_after_its_timeout():
    run = running(idle_timeout=100)
    run.is_in_use = False
    assert run.run(100).ending is None
    assert run.run(1).ending.reason_code == "idle"


def test_node_that_falls_silent_is_replaced_and_its_job_cancelled():
    run = running(workers=2)
    run.jobs[0].is_connected = False
    assert 20 <= run.until(lambda: run.fleet.notes) <= 22
    assert list(run.fleet.notes) == ["Worker job 100_0 on n100-0 fell silent; replacing it (1 of 3)."]
    assert run.run(10).states() == ["CANCELLED", "RUNNING", "RUNNING"]


@pytest.mark.parametrize(
    ("fate", "words"),
    [
        ("launch", "on n100-0 could not open its log in the run's directory"),
        ("hangs", "was not ready within 30s (startup_timeout)"),
        ("prologue", "failed in its prologue"),
    ],
)
def test_job_that_never_becomes_ready_fails_the_run(fate, words):
    run = Simulation(fate=fate, startup_timeout=30).run(40)
    assert (run.ending.state, run.ending.log) == ("failed", "workers-0-0.log")
    assert words in run.ending.reason
    assert len(run.jobs) == 1


def test_agents_last_words_are_the_runs_reason():
    run = running(max_replacements=0)
    run.jobs[0].final_messages = FinalMessages(failure=Failure("the fork server died."))
    run.jobs[0].end("FAILED", Exit(1, "container", host="n7"))
    assert run.run(2).ending.reason == "worker job 100_0 on n7 failed: the fork server died."


@pytest.mark.parametrize("how", ["scale", "adapt"])
def test_new_jobs_that_crash_are_not_submitted_for_ever(how):
    run = running(max_replacements=1, adapt=(1, 2) if how == "adapt" else None)
    run.fate, run.demand = "prologue", 500
    if how == "scale":
        run.scale(2)
    assert run.run(900).states() == ["RUNNING", "FAILED", "FAILED"]
    assert (run.ending, run.fleet.expected()) == (None, 1)
    assert "not replacing it (max_replacements)" in run.fleet.notes[-1]


def test_job_whose_sbatch_lost_its_answer_is_cancelled():
    run = running()
    run.fate, run.sbatch_error, run.sbatch_queues_anyway = "held", SlurmDown("timed out"), True
    with pytest.raises(SlurmDown):
        run.scale(2)
    assert run.run(2).states() == ["RUNNING", "PENDING"]
    assert run.run(5).states() == ["RUNNING", "CANCELLED"]


def test_replacement_waits_out_an_outage():
    run = running(workers=2)
    run.sbatch_error, run.slurm_answers = SlurmDown("no answer"), False
    run.jobs[0].end("FAILED", Exit(137, "container", host="n1"))
    assert (run.run(300).workers, run.fleet.expected()) == (1, 2)
    run.sbatch_error, run.slurm_answers = None, True
    assert run.until(lambda: run.workers == 2) < 15


def test_shrinking_gives_up_queued_jobs_first():
    run = running(workers=2)
    run.fate = "held"
    run.scale(4)
    run.run(2).scale(1)
    assert sorted(run.run(2).states()) == ["CANCELLED", "CANCELLED", "COMPLETED", "RUNNING"]


def test_growth_keeps_within_the_job_limit_as_a_submission_would():
    site = Site(associations=(Association("a", "", "", Quota("account a", max_submitted=10)),))
    run = running(site=site)
    run.scale(20)
    assert run.run(10).workers == 20
    assert len(run.jobs) + 1 <= 10
    assert (
        run.jobs[1].array.nodes_per_task
        == planned(site=site, workers=20, workers_per_node=1).jobs[1].array.nodes_per_task
    )


@given(
    st.lists(
        st.tuples(st.sampled_from(["kill", "silence", "scale"]), st.integers(1, 6), st.integers(0, 40)), max_size=8
    )
)
def test_after_any_faults_the_run_has_the_size_last_asked_for_and_no_other_job(events):
    run, wanted = running(workers=3, max_replacements=99, renew=True, time=120), 3
    for kind, number, pause in events:
        live = [job for job in run.jobs if job.is_connected]
        if kind == "scale":
            run.scale(wanted := number)
        elif live and kind == "kill":
            live[number % len(live)].end("NODE_FAIL")
        elif live:
            live[number % len(live)].is_connected = False
        run.run(pause)
    run.run(30).until(lambda: run.workers == wanted == sum(s in ("PENDING", "RUNNING") for s in run.states()), 60)


def test_workers_with_no_taker_stay_for_their_data_or_until_their_limit():
    assert must_stay(is_expiring=True, holds_data=False, has_taker=False)
    assert must_stay(is_expiring=False, holds_data=True, has_taker=False)
    assert not must_stay(is_expiring=False, holds_data=False, has_taker=False)
    assert not must_stay(is_expiring=True, holds_data=True, has_taker=True)


@given(st.sampled_from([60, 300, 3600, 86400]), st.floats(0.01, 1.5), st.floats(0, 1))
def test_under_renewal_a_task_that_fits_finishes_and_any_other_fails_soon(limit, share, begins):
    """Jobs follow each other as the fleet renews them. Their workers join after 3 s."""
    usable, length = limit - 3 - 4, share * limit
    lead = planned(time=limit).record.spec.retire_margin + min(limit / 4, 900)
    left, late_by = usable - begins * (limit - lead), None
    for count in range(1, 4):
        if length <= left:
            return
        successor = limit - lead
        verdict = after_interruption(
            Interruption(left, count, late_by), JobTimeLeft(limit, successor, new_jobs_come=True)
        )
        if verdict == "fail":
            assert length > min(usable, 0.98 * limit)
            return
        left, late_by = (usable, 0) if verdict == "hold" else (successor, None)
    pytest.fail("it is still being tried")


def test_a_lifetimes_end_is_no_crash():
    slot = Slot(0, "0.0-0", ())
    assert {after_death(slot, LIFETIME_OVER, 1).cause for _ in range(20)} == {""}


def test_only_quick_deaths_without_a_task_are_a_crash_loop():
    slot = Slot(0, "0.0-0", ())
    assert [after_death(slot, -6, 1).pause for _ in range(4)] == pytest.approx([0.2, 0.4, 0.8, 1.6])
    assert after_death(slot, -6, 61).pause == 0.1
    for _ in range(4):
        after_death(slot, 3, 1)
    with pytest.raises(IbstackError, match="died 5 times in a row; it exited with status 3"):
        after_death(slot, 3, 1)
    slot.blameless = True
    assert after_death(slot, -9, 1).pause == 0.1


def test_a_run_that_starts_empty_outlasts_its_worker_jobs():
    run = Simulation(workers=0, time=600).run(30)
    assert (run.jobs, run.ending) == ([], None)
    run.scale(2)
    run.until(lambda: run.workers == 2)
    run.run(900)
    assert (run.workers, run.ending) == (0, None)
    assert "Scale again" in run.fleet.notes[-1]
    run.scale(1)
    run.until(lambda: run.workers == 1)


def test_an_empty_runs_first_job_shows_that_none_can_work():
    run = Simulation(workers=0, fate="prologue").run(5)
    run.scale(1)
    assert "failed in its prologue" in run.run(60).ending.reason
    assert len(run.jobs) == 1


def test_a_reason_has_to_last_before_it_ends_a_run():
    run = Simulation(fate="held").run(2)
    for _ in range(5):
        run.jobs[0].reason = "PartitionConfig"
        run.run(20).jobs[0].reason = "Resources"
        assert not run.run(1).ending
    run.jobs[0].reason = "PartitionConfig"
    assert run.run(40).ending.reason_code == "cannot-start"


def test_a_refused_replacement_is_tried_again_but_not_for_ever():
    run = Simulation(workers=2).run(10)
    run.sbatch_error = IbstackError("QOSMaxSubmitJobPerUserLimit")
    run.jobs[0].end("NODE_FAIL")
    run.run(900).sbatch_error = None
    run.until(lambda: run.workers == 2, 100)
    run.sbatch_error = IbstackError("not from this node")
    for job in run.jobs:
        job.end("NODE_FAIL")
    assert "no worker job could be queued: not from this node" in run.run(800).ending.reason


def test_at_the_limit_on_jobs_renewal_retires_one_job_at_a_time():
    run = Simulation(workers=3, renew=True)
    run.most_jobs = 3
    run.run(3 * 3600)
    assert (min(run.sizes[run.sizes.index(3) :]), run.ending, len(run.jobs) >= 12) == (2, None, True)


def test_under_min_time_renewal_follows_the_time_that_a_job_has_got():
    run = Simulation(workers=2, renew=True, time=86400, min_time=600)
    run.granted_time = 600
    run.run(3600)
    assert (min(run.sizes[1:]), "TIMEOUT" in run.states(), 14 <= len(run.jobs) <= 22) == (2, False, True)
