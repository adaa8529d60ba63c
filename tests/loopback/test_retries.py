"""`run --retries`, in the foreground and detached, and `run --like` with no script."""

import json
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from ibstack.runtime.sweep.store import Store
from tests.lab import faults
from tests.lab.cluster import eventually

slow = pytest.mark.slow
INPUTS = 5000
# An input takes its time only while `hurry` is missing, so the test decides how far each attempt gets.
SWEEP = f"""
    import json, os, time
    import distributed, ibstack

    def square(n):
        with open("computed", "a") as file:
            file.write(f"{{n}}\\n")
        time.sleep(0 if os.path.exists("hurry") else 0.3)
        return n * n

    with open("computed", "a") as file:
        file.write("start\\n")
    distributed.Client()
    results = ibstack.sweep(square, range({INPUTS}), keep="kept")
    json.dump(results, open("results.json", "w"))
"""
WAITS = """
    import sys, time, distributed
    client = distributed.Client()
    print("attempt", file=open("attempts", "a"), flush=True)
    if sys.argv[1] == "fail":
        sys.exit("no input")
    if sys.argv[1] == "deaf" and open("attempts").read() == "attempt\\n":
        time.sleep(600)
    if sys.argv[1] == "wait":
        client.submit(time.sleep, 600).result()
"""


def lines(user, name):
    return (user.folder / name).read_text().split() if (user.folder / name).exists() else []


def kept_inputs(user):
    """From a copy, since the folder may be another account's. An integer's key holds it in hexadecimal."""
    with tempfile.TemporaryDirectory() as copy:
        for file in user.folder.glob("kept/*.results"):
            shutil.copy(file, copy)
        return {int(key[1:-1], 16) for key in Store(Path(copy), "", list).places}


def attempts(user):
    return json.loads(user.ibstack("status", "--all", "--json").stdout)


@slow
@pytest.mark.parametrize("detach", [False, True])
def test_a_sweep_outlasts_two_killed_schedulers_and_a_time_limit(alice, lab, detach):
    def time_limit():
        for job in faults.jobs(alice, "scheduler"):
            lab.slurm.set_time_left(job, 1)

    outlast_faults(alice, time_limit, *(["--detach"] if detach else []))


def outlast_faults(alice, time_limit, *options):
    def kill():
        faults.runtimes(alice, "scheduler")[0].kill()

    alice.write("work.py", SWEEP)
    words = ["run", "--name=long", "--workers=2", "--retries=3", *options, "work.py"]
    kept_at_start = [set()]
    with alice.start("ibstack", *words) as process:
        for number, fault in enumerate([kill, time_limit, kill], start=1):
            eventually(lambda: len(kept_inputs(alice)) > len(kept_at_start[-1]) + 5, 120)
            fault()
            eventually(lambda n=number: len(list(alice.folder.glob(".home/runs/long.*"))) == n, 120)
            kept_at_start.append(kept_inputs(alice))
        alice.write("hurry", "")
        errors = process.communicate(timeout=120)[1]
    alice.lab.wait_until_empty(120)
    assert process.returncode == 0, errors
    assert json.loads((alice.folder / "results.json").read_text()) == [n * n for n in range(INPUTS)]
    computed = [set(map(int, part.split())) for part in " ".join(lines(alice, "computed")).split("start")[1:]]
    assert [new & kept for new, kept in zip(computed, kept_at_start, strict=True)] == [set()] * 4
    codes = [run["reason_code"] for run in sorted(attempts(alice), key=lambda run: run["created"])]
    assert codes == ["scheduler-failed", "time-limit", "scheduler-failed", "clients-finished"]
    assert json.loads(alice.ibstack("report", "long", "--json").stdout)["attempt"] == 4


def test_a_detached_run_starts_again_as_often_as_it_may_even_if_its_retry_job_is_preempted(alice, lab):
    def preempt(role):
        (node,) = eventually(lambda: faults.jobs(alice, role)).values()
        faults.preempt(alice, node)

    alice.write("work.py", WAITS)
    with faults.gate(alice, "squeue") as closed:
        alice.ibstack("run", "--detach", "--retries=1", "work.py", "wait")
        eventually(lambda: lines(alice, "attempts"), 120)
        closed.touch()  # The retry job begins by asking squeue.
        preempt("scheduler")
        preempt("retry")
    eventually(lambda: len(lines(alice, "attempts")) == 2, 120)
    preempt("scheduler")
    lab.wait_until_empty()
    assert len(attempts(alice)) == 2
    assert "retry 1 of 1: the scheduler's job" in alice.all_logs()
    assert all(name in alice.status()["notes"][-1] for name in ("--retries", "scheduler.partition", "scheduler.where"))


@slow
@pytest.mark.parametrize("detach", [[], ["--detach"]])
@pytest.mark.parametrize("end", ["stop", "scheduler", "workers", "error"])
def test_no_attempt_follows_stop_scancel_or_the_scripts_own_error(alice, lab, detach, end):
    alice.write("work.py", WAITS)
    with alice.start(
        "ibstack", "run", *detach, "--retries=2", "work.py", "fail" if end == "error" else "wait"
    ) as process:
        eventually(lambda: lines(alice, "attempts"), 120)
        if end == "stop":
            alice.ibstack("stop")
        elif end != "error":
            alice.run("scancel", *faults.jobs(alice, end))
        process.communicate(timeout=120)
    lab.wait_until_empty()
    assert (len(attempts(alice)), process.returncode) == (1, 0 if detach else 1)
    if end == "error":
        assert (
            "client-0| no input\nclient-0| ibstack: the script exited with status 1\n"
            in alice.ibstack("logs", "--errors").stdout
        )


@slow
def test_stop_calls_off_an_attempt_that_is_due(alice, lab):
    alice.write("work.py", WAITS)
    with alice.start("ibstack", "run", "--retries=2", "work.py", "deaf") as process:
        eventually(lambda: lines(alice, "attempts"), 120)
        faults.runtimes(alice, "scheduler")[0].kill()
        lab.wait_until_empty()
        alice.ibstack("stop", "--all")
        lab.processes("work.py deaf")[-1].send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert len(attempts(alice)) == 1


@slow
def test_a_script_that_does_not_notice_is_ended_and_like_repeats_it_from_anywhere(alice, lab):
    alice.write("work.py", WAITS)
    with alice.start("ibstack", "run", "--name=first", "--retries=1", "work.py", "deaf") as process:
        eventually(lambda: lines(alice, "attempts"), 120)
        faults.runtimes(alice, "scheduler")[0].kill()
        errors = process.communicate(timeout=150)[1]
    assert (process.returncode, len(lines(alice, "attempts")), lab.processes("work.py")) == (0, 2, []), errors
    again = alice.ibstack("run", "--like=first", "--workers=2", cwd=lab.folder)
    assert (len(lines(alice, "attempts")), "Running work.py deaf in" in again.stderr) == (3, True)


def test_bad_input(alice):
    alice.write("work.py", "")
    for words, error in {
        "": "needs a script",
        "--detach --retries=1 --set scheduler.where=here work.py": "a job of its own",
    }.items():
        result = alice.ibstack("run", *words.split(), check=False)
        assert (result.returncode, error in result.stderr) == (2, True)


@slow
def test_the_retry_job_follows_a_scheduler_that_has_handed_over(alice, lab):
    alice.write("work.py", WAITS)
    alice.ibstack("run", "--detach", "--retries=1", "--time=10m", "--set=slurm.options=--hold", "work.py", "wait")
    (first,), (waiting,) = eventually(lambda: faults.jobs(alice, "scheduler")), faults.jobs(alice, "retry", "PENDING")
    lab.slurm.set_time_left(first, 300)
    eventually(lambda: set(faults.jobs(alice, "retry", "PENDING")) - {waiting}, 120)
    assert (first in faults.jobs(alice, "scheduler"), len(attempts(alice))) == (False, 1)
    alice.ibstack("stop")
    lab.wait_until_empty()
    assert len(attempts(alice)) == 1
