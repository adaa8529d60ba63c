"""While tasks wait, workers are coming or the client is told. And what counts as a job's failure."""

from hypothesis import example, given
from hypothesis import strategies as st

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import Exit
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.slurm.jobs import avoiding
from ibstack.runtime.scheduler.actions import Cancel, FailWaitingTasks, WarnClients
from ibstack.runtime.scheduler.worker_jobs import Observation
from tests.pure.simulation import Simulation

SHAPES = [{"workers": 2}, {"workers": 0}, {"workers": 1, "adapt": (1, 2)}, {"workers": 0, "adapt": (0, 3)}]
EVENTS = ["PREEMPTED", "NODE_FAIL", "CANCELLED", "crash", "break", "mend", "refuse", "scale"]


def live(run):
    return [job for job in run.jobs if job.state in ("PENDING", "RUNNING")]


def strike(run, event, number):
    if event in ("break", "mend"):
        run.fate, run.sbatch_error = "prologue" if event == "break" else "well", None
    elif event == "refuse":
        run.sbatch_error = IbstackError("not from this node")
    elif event == "scale":
        if not run.adapt and not run.sbatch_error:
            run.scale(number)
    elif jobs := live(run):
        job = jobs[number % len(jobs)]
        job.end("FAILED", Exit(1, "container", host=job.host)) if event == "crash" else job.end(event)


@given(
    st.sampled_from(SHAPES),
    st.booleans(),
    st.integers(0, 3),
    st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 3), st.integers(1, 60)), max_size=8),
)
@example(SHAPES[2], False, 3, [("mend", 0, 10), *[("PREEMPTED", 1, 10)] * 4])
@example(SHAPES[1], False, 3, [("scale", 1, 10), ("CANCELLED", 0, 1)])
def test_while_tasks_wait_workers_are_coming_or_the_client_is_told(shape, renew, most, events):
    run = Simulation(time=120, startup_timeout=30, renew=renew, max_replacements=most, **shape)
    run.demand, untold = 2, 0
    for event, number, pause in [*events, ("none", 0, 300)]:
        if event != "none" and not run.ending:
            strike(run, event, number)
        for _ in range(pause):
            run.run(1)
            if live(run):
                run.told.clear()
            untold = 0 if live(run) or run.told or run.ending else untold + 1
            # A refused job is tried for startup_timeout, and a stranded task waits 10 s.
            assert untold < 90, (run.states(), run.fleet.notes)


def test_preemption_is_no_failure_so_adapt_grows_again():
    run = Simulation(workers=1, adapt=(1, 2), time=300)
    run.demand = 2
    for _ in range(6):
        run.until(lambda: run.workers == 2)
        live(run)[-1].end("PREEMPTED")
    run.run(900).until(lambda: run.workers == 2, 60)
    assert not run.told


def test_only_failures_in_a_row_count():
    run = Simulation(workers=2, max_replacements=1)
    for _ in range(5):
        run.until(lambda: run.workers == 2)
        live(run.run(40))[0].end("NODE_FAIL")
    run.until(lambda: run.workers == 2)
    run.fate = "prologue"
    live(run.run(40))[0].end("NODE_FAIL")
    assert (run.run(100).fleet.expected(), len(run.jobs)) == (1, 8)


def test_tasks_fail_after_scancel_and_only_wait_for_a_first_scale():
    run = Simulation(workers=0)
    run.demand = 1
    assert [type(action) for action in run.run(100).told] == [WarnClients]
    run.scale(1)
    run.until(lambda: run.workers)
    run.jobs[0].end("CANCELLED")
    assert run.run(15).told[-1] == FailWaitingTasks(frozenset(["cpu"]), "its worker jobs were cancelled")


def test_replacements_avoid_a_node_on_which_a_job_could_not_start():
    run = Simulation(workers=1).run(50)
    run.fate = "prologue"
    run.jobs[0].end("NODE_FAIL")
    run.until(lambda: len(run.submits) == 3)
    assert [submit.bad_nodes for submit in run.submits] == [(), ("n101-0",), ("n101-0", "n102-0")]
    assert avoiding(SlurmSettings(options=("-xn9",)), ["n1"]).options[-1] == "--exclude=n9,n1"


def test_an_idle_run_keeps_the_nodes_with_published_data_and_regrows_for_a_client():
    run = Simulation(workers=3, idle_timeout=100).run(10)
    run.has_data, run.is_in_use, run.jobs[1].nbytes = True, False, 8
    assert (run.run(500).ending, run.states()) == (None, ["COMPLETED", "RUNNING", "COMPLETED"])
    run.is_in_use = True
    run.until(lambda: run.workers == 3, 10)
    run.has_data = run.is_in_use = False
    assert run.run(102).ending.reason_code == "idle"


def test_a_job_whose_retirement_raises_is_cancelled():
    run = Simulation(workers=2).run(10)
    job = run.fleet.jobs[0]
    seen = Observation(run.now, 2, run._observation().nodes, (), lambda _: None, failed_to_retire=[job])
    assert Cancel([job.slurm_id]) in run.fleet.decide(seen, None)


def test_a_job_waits_for_another_of_its_partitions_and_for_slurmdbd():
    for reason, partition in (("PartitionTimeLimit", "short,long"), ("InvalidAccount", "short")):
        run = Simulation(fate="held", slurm=SlurmSettings(partition=partition)).run(2)
        run.jobs[0].reason = reason
        assert (run.run(600).ending, run.states()) == (None, ["PENDING"])


def test_a_scheduler_hands_over_before_it_would_cut_its_queued_workers_short():
    run = Simulation(fate="held", time=600)
    waited = run.until(lambda: run.fleet.wants_new_scheduler(run.now), 4200)
    assert run.record.scheduler_time - waited == 599
    assert not Simulation(time=600).run(500).fleet.wants_new_scheduler(run.now)
