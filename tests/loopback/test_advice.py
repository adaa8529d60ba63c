"""Advice is tested by following it: the next run must succeed, or cost less. Also what a report says of failures."""

import json
import re
import shlex

import pytest

from ibstack.core.units import GIB, MIB
from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import nodes
from tests.loopback.test_report import advised, report, run

slow = pytest.mark.slow
ONE_LARGE = """
    import sys
    def load(name, mib):
        held = numpy.ones(mib * 2**17)
        time.sleep(0.6 if mib > 1 else 0.3)
        return len(held)
    large = client.submit(load, "day-5.nc", mib=900, resources=dict.fromkeys(sys.argv[1:], 1))
    small = [client.submit(load, f"day-{day}.nc", mib=1) for day in (1, 2, 3, 4, 6, 7, 8)]
    distributed.wait([large, *small])
    large.result()
"""


def follow(user, found, *, options=None, script=()):
    """The report of the next run, which must succeed."""
    for advice in found["advice"]:
        assert shlex.join(advice["options"]) in advice["text"]
    options = options or [word for advice in found["advice"] for word in advice["options"]]
    user.ibstack("run", "--like", found["name"], *options, *script, timeout=400)
    print(user.ibstack("report", found["name"]).stdout, user.ibstack("report").stdout)
    return report(user)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=slow)])
def test_the_task_that_ran_out_of_memory_is_named_with_its_arguments(alice, threads):
    result, found = run(alice, ONE_LARGE, "--workers=2", f"--threads={threads}", "--memory-per-worker=500MiB")
    call = "load('day-5.nc', mib=900)"
    assert re.search(
        rf"KilledWorker: Task {re.escape(call)} .* ran out of memory, at a limit of 500 MiB", result.stderr
    )
    assert [(death["call"], death["other_tasks"]) for death in found["deaths"]] == [(call, 0)] * 4
    assert call in [task["call"] for task in found["failed_tasks"]]
    (advice,) = found["advice"]
    assert all(words in advice["text"] for words in (call, "How much is needed is unknown", "a pool"))

    samples = json.loads((faults.run_directory(alice) / "history.json").read_text())["samples"]
    assert max(sample[-1] for sample in samples) >= 0.95
    if threads == 2:
        alice.ibstack("report", "--html", "report.html")
        assert "The fullest worker" in (alice.folder / "report.html").read_text()
        assert follow(alice, found)["deaths"] == []
        options = shlex.split(re.search(r"try (--pools .*?), and", advice["text"])[1])
        first, big = follow(alice, found, options=options, script=("work.py", "big"))["pools"]
        assert (first["worker_memory_limit"], big["name"], big["worker_memory_limit"]) == (500 * MIB, "big", 2 * GIB)
        assert first["peak_worker_memory"] < 500 * MIB < 900 * MIB < big["peak_worker_memory"]
        assert re.search(r"\nbig +1 .* core-hours held.* of 2 GiB", alice.ibstack("report").stdout)


@slow
def test_a_pool_gets_advice_of_its_own(alice):
    code = 'client.submit(lambda: (numpy.ones(2**26), time.sleep(1))[1], resources={"big": 1}).result()'
    _, found = run(alice, code, "--memory-per-worker=1GiB", "--pools=big.memory_per_worker=400MiB")
    (advice,) = found["advice"]
    assert (advice["pool"], "at 400 MiB a worker" in advice["text"]) == ("big", True)
    assert [pool["death_count"] for pool in found["pools"]] == [0, 4]
    assert follow(alice, found)["pools"][0]["worker_memory_limit"] == GIB


@slow
def test_idle_cores_of_whole_nodes_are_named(alice):
    _, found = run(alice, "client.submit(time.sleep, 2).result()", *nodes(2), "--exclusive")
    assert (advised(found), "254 were idle" in found["advice"][0]["text"]) == (["exclusive"], True)
    again = follow(alice, found)
    assert (again["advice"], again["core_seconds_held"] < found["core_seconds_held"] / 10) == ([], True)


@slow
@pytest.mark.parametrize(
    ("code", "words", "expected"),
    [
        ("client.submit(time.sleep, 62).result()", ("--workers=2", "--threads=4"), ["workers"]),
        ("client.gather(client.map(time.sleep, [3] * 8, pure=False)); time.sleep(60)", ("--threads=8",), ["workers"]),
        (
            "client.submit(abs, 1).result(); time.sleep(70)",
            ("--memory-per-worker=8GiB",),
            ["memory_per_worker", "adapt"],
        ),
    ],
    ids=["one long task", "a burst", "no more tasks"],
)
def test_advice_on_idle_workers_lowers_the_cost_and_is_not_given_again(alice, code, words, expected):
    _, found = run(alice, code, *words)
    assert advised(found) == expected
    again = follow(alice, found)
    assert again["pools"][0]["core_seconds_held"] < 0.75 * found["pools"][0]["core_seconds_held"]
    assert again["core_seconds_held"] < found["core_seconds_held"]
    assert not [advice for advice in again["advice"] if advice["setting"] in expected]


@slow
def test_advice_on_spilling_ends_it(alice):
    code = "distributed.wait(held := client.map(lambda n: numpy.random.random(2**22), range(24))); time.sleep(2)"
    _, found = run(alice, code, "--memory-per-worker=600MiB")
    assert advised(found) == ["memory_per_worker"]
    assert follow(alice, found)["bytes_spilled"] == 0


def test_failures_output_and_a_kill_are_on_record(alice, lab):
    alice.submit()
    assert "Tasks        none ran" in eventually(
        lambda: (text := alice.ibstack("report").stdout) and "Tasks" in text and text
    )
    alice.client("""
        import logging, distributed
        def read(name):
            print("opening", name)
            logging.getLogger("reader").warning("no header")
            raise ValueError(f"{name} is empty")
        failing = client.submit(read, "a.nc", key="read-a")
        distributed.wait([client.submit(len, failing), client.submit(abs, 1)])
        try:
            ibstack.sweep(lambda n: 1 / n, [0])
        except ibstack.SweepError:
            distributed.fire_and_forget(client.map(time.sleep, [600] * 3, pure=False))
        answer(client.nthreads())
    """)
    eventually(lambda: report(alice)["unfinished_task_count"] == 4)
    faults.runtimes(alice, "scheduler")[0].kill()
    lab.wait_until_empty()
    shown = alice.ibstack("report").stdout
    assert re.search(
        r"Known until +[\d:]+: the scheduler was ended.*\nTasks +2 finished, 2 failed, 4 unfinished", shown
    )
    assert re.search(r"read-a = read\('a.nc'\) +ValueError\('a.nc is empty'\)\nlambda\(0\) +ZeroDivisionError", shown)
    assert "| [worker 0.0-0, task read-a] opening a.nc\n" in alice.ibstack("logs").stdout
    errors = alice.ibstack("logs", "--errors").stdout
    assert ("[worker 0.0-0, task read-a] WARNING:reader:no header\n" in errors, "opening" in errors) == (True, False)


@slow
def test_the_time_limit_leaves_unfinished_tasks(alice, lab):
    alice.write(
        "work.py", "import distributed, time\nc = distributed.Client()\nc.gather(c.map(time.sleep, [600, 601, 602]))"
    )
    with alice.start("ibstack", "run", "work.py") as process:
        eventually(lambda: lab.jobs() and report(alice)["unfinished_task_count"] == 3)
        lab.slurm.set_time_left(*faults.jobs(alice, "scheduler"), 12)
        process.communicate(timeout=150)
    found = report(alice)
    assert (found["unfinished_task_count"], found["is_complete"], advised(found)[0]) == (3, True, "time")


@slow
def test_a_run_that_fails_as_it_starts_was_not_queued_meanwhile(alice, lab):
    alice.ibstack("submit", "--prologue", "sleep 6; false")
    lab.wait_until_empty()
    found = report(alice)
    assert (found["queued_seconds"] < found["starting_seconds"], found["working_seconds"]) == (True, None)


@slow
def test_under_slurmcluster_the_error_names_memory_and_a_sweep_makes_it_grow(alice):
    error, workers = alice.program(
        alice.lab.python[0],
        """
        import json, os, time, numpy, distributed, ibstack
        with ibstack.SLURMCluster(cores=1, memory="500MiB") as cluster, distributed.Client(cluster) as client:
            cluster.adapt(minimum=0, maximum=3)
            pids = ibstack.sweep(lambda n: time.sleep(0.05) or os.getpid(), range(1200))
            error = client.submit(lambda mib: (numpy.ones(mib * 2**17), time.sleep(1)), 900).exception()
            print(json.dumps([str(error) if isinstance(error, distributed.KilledWorker) else None, len(set(pids))]))
        """,
    )
    assert (workers, bool(re.match(r"Task lambda\(900\) .* ran out of memory", error))) == (3, True), error
