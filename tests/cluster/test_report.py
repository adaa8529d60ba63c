"""Reports that need the lab's network or a browser. tests/loopback has the other rules of advice."""

import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ibstack.core.units import slurm_seconds
from tests.lab import faults
from tests.lab.accounts import require
from tests.lab.cluster import eventually
from tests.lab.faults import nodes
from tests.loopback.test_report import advised, report, run

pytestmark = pytest.mark.slow

MOVING = """
    first, second = client.nthreads()
    for _ in range(10):
        block = client.submit(numpy.ones, 2**22, workers=[first], pure=False)
        client.submit(len, block, workers=[second]).result()
"""


def test_a_killed_run_agrees_with_measurements_from_outside(alice, lab):
    def sent_on_ib0():
        counter = "cat /sys/class/net/ib0-n*/statistics/rx_bytes"
        return sum(map(int, lab.root.run("sh", "-c", counter).stdout.split()))

    before = sent_on_ib0()
    alice.submit(*nodes(2), "--protocol=tls")
    busy = """
    def spin():
        held = numpy.ones(2**25)
        while time.thread_time() < 35:
            held.sum()
    client.gather([client.submit(spin, workers=[worker], pure=False) for worker in (first, second)])
    answer(0)
    """
    alice.client("    import numpy" + MOVING + busy)
    time.sleep(16)
    processes = lab.processes("ibstack.runtime.")
    cpu = sum(sum(process.cpu_times()[:2]) for process in processes)
    peaks = (re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{w.pid}/status").read_text())[1] for w in faults.workers(alice))
    peak, sent = max(map(int, peaks)) * 1024, sent_on_ib0() - before
    held = sum(int(cpus) * slurm_seconds(ran) for cpus, ran in map(str.split, lab.jobs("%C %M")))
    for runtime in (*faults.runtimes(alice, "scheduler"), *faults.runtimes(alice, "agent")):
        faults.signal_job(runtime, signal.SIGKILL)
    lab.wait_until_empty()

    found = report(alice)
    ours = (
        found["core_seconds_used"],
        found["core_seconds_held"],
        found["peak_worker_memory"],
        found["bytes_moved"]["tcp"],
    )
    print("Reported against measured:", *zip(ours, (cpu, held, peak, sent), strict=True))
    assert ours == pytest.approx((cpu, held, peak, sent), rel=0.1)
    assert (found["state"], found["reason_code"]) == ("failed", "scheduler-failed")
    assert advised(found) == ["exclusive", "protocol"]


def test_a_lost_node_is_one_death_with_its_task_and_shows_in_a_browser(alice, lab):
    require("chromium")
    alice.submit(*nodes(2, 2))
    computation = faults.Computation(alice)
    host = alice.status()["nodes"][0]["host"]
    with faults.node_down(lab, host):
        (death,) = eventually(lambda: report(alice)["deaths"])
    computation.assert_right()
    assert (death["node"], death["worker"], death["task"][:5]) == (host, None, "gated")
    alice.ibstack("report", "--html", "report.html")
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["unshare", "--net", *browser, f"--user-data-dir={alice.folder}/browser", alice.folder / "report.html"]
    assert re.search("CPUs in use.*lost its node", subprocess.check_output(command, text=True, timeout=60), re.S)


def test_data_between_nodes_without_rdma_gets_advice(alice):
    result, found = run(alice, MOVING + "    time.sleep(1)", *nodes(2))
    assert (result.returncode, advised(found)) == (0, ["exclusive", "rdma"]), result.stderr
