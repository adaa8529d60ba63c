"""Reports of real runs: each rule of advice on one that should set it off, and none on a healthy one."""

import json
import re

import pytest

from ibstack.core.units import MIB
from tests.lab.faults import nodes

PRELUDE = "import os, time, numpy, distributed\nclient = distributed.Client()\n"
HOSTILE_KEY = "<script>alert(1)</script>\x1b[2J"


def report(user):
    return json.loads(user.ibstack("report", "--json").stdout)


def run(user, code, *words):
    script = user.write("work.py", code)
    script.write_text(PRELUDE + script.read_text())
    result = user.ibstack("run", *words, script, check=False, timeout=400)
    return result, report(user)


def advised(found):
    return [advice["setting"] for advice in found["advice"]]


@pytest.mark.slow
def test_a_run_that_ran_out_of_memory_says_so_and_can_be_repeated_with_more(alice):
    code = f"client.submit(lambda: (numpy.ones(2**26), time.sleep(3))[1], key={HOSTILE_KEY!r}).result()"
    words = ("--memory-per-worker=400MiB", "--dask=distributed.scheduler.allowed-failures=1", "--name=small")
    result, found = run(alice, code, *words)
    assert re.search(
        r"\nRun small failed after .* core-hours held.*\n.*2 deaths.*1 failed task. `ibstack report small` has advice.\n$",
        result.stderr,
    )
    assert (found["state"], advised(found), len(found["jobs"])) == ("failed", ["memory_per_worker"], 2)
    assert [(death["task"], "memory limit" in death["cause"]) for death in found["deaths"]] == [(HOSTILE_KEY, True)] * 2
    assert found["peak_worker_memory"] > 0.95 * found["worker_memory_limit"] == 380 * MIB

    shown = alice.ibstack("report", "--html", "report.html").stdout
    page = (alice.folder / "report.html").read_text()
    assert ("\x1b" in shown, "<script" in page, "&lt;script&gt;" in page, page.count("<svg")) == (False, False, True, 1)

    alice.write("ibstack.yaml", "workers: 7")
    again = alice.ibstack("run", "--like=small", *found["advice"][0]["options"], "work.py")
    assert "1 worker on 1 node" in again.stderr
    assert (report(alice)["deaths"], report(alice)["name"] != "small") == ([], True)


@pytest.mark.slow
def test_a_sweep_input_that_ran_out_of_memory_is_named_once_and_alone_computed_again(alice):
    code = """
import ibstack
def hold(mib):
    print("holds", mib, file=open("held", "a"))
    return (numpy.ones(mib * 2**17), time.sleep(mib / 200))[1]
ibstack.sweep(hold, [1, 2, 3, 600, 4, 5], keep="kept")
"""
    _, found = run(alice, code, "--workers=2", "--memory-per-worker=400MiB", "--name=small")
    assert "a worker, in sweep input hold(600). How" in found["advice"][0]["text"]
    assert [(task["call"], "report" in task["error"]) for task in found["failed_tasks"]] == [("hold(600)", False)]
    (alice.folder / "held").unlink()
    alice.ibstack("run", "--like=small", *found["advice"][0]["options"])
    assert (alice.folder / "held").read_text() == "holds 600\n"


@pytest.mark.slow
def test_a_healthy_run_gets_no_advice(alice):
    _, found = run(alice, "client.gather(client.map(time.sleep, [1] * 130, pure=False))", "--workers=2")
    assert (found["advice"], found["deaths"], found["slow_node"], found["working_seconds"] > 60) == ([], [], None, True)
    assert (found["task_kinds"][0]["name"], round(found["task_kinds"][0]["seconds"] / 130, 1)) == ("sleep", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words", "expected"),
    [
        ("time.sleep(62)", (), ["idle_timeout"]),
        (
            """
            slow = min(client.nthreads())
            client.gather(client.map(lambda n: time.sleep(2.5 if distributed.get_worker().address == slow else 0.5), range(45)))
            """,
            (*nodes(2), "--dask=distributed.scheduler.worker-saturation=1.0"),
            ["exclusive", "slurm.options"],
        ),
        (
            """
            # On two cores the workers would else be slower than the scheduler.
            class Costly(distributed.SchedulerPlugin):
                def transition(self, *arguments, **options):
                    sum(range(50_000))
            client.register_plugin(Costly())
            start = time.time()
            while time.time() - start < 40:
                client.gather(client.map(abs, range(2000), pure=False))
            """,
            ("--workers=8",),
            ["workers"],
        ),
    ],
    ids=["no task", "slow node", "saturated"],
)
def test_advice_follows_from_the_figures(alice, code, words, expected):
    result, found = run(alice, code, *words)
    print(alice.ibstack("report").stdout)
    assert (result.returncode, advised(found)) == (0, expected), result.stderr
