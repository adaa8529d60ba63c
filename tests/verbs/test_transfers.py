"""The main job over a real verbs device. Soft-RoCE says nothing about speed."""

import sys
from pathlib import Path

import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.guest import GUEST_MARKS

pytestmark = GUEST_MARKS
TWO_NODES = ("--workers", "2", "--workers-per-node", "1", "--exclusive", "--dashboard", "off")
SCATTER_AND_GATHER = """
import ibstack, numpy
with ibstack.connect() as client:
    block = numpy.arange(2**19, dtype="f8")
    copies = [client.scatter(block, direct=True, hash=False, workers=[w]) for w in client.nthreads()]
    print([bool((back == block).all()) for back in client.gather(copies, direct=True)])
"""
# The lanes of the connections that a direct scatter and a dependency's fetch have just used.
AND_THEIR_LANES = """
    def lanes(pool):
        return sorted({lane for comms in pool.available.values() for comm in comms for lane in comm.route().lanes})
    print(lanes(client.rpc))
    second = list(client.nthreads())[1]
    print(client.submit(numpy.array_equal, *copies, workers=[second]).result())
    print(client.run(lambda dask_worker: lanes(dask_worker.rpc))[second])
"""
# A packet carries at most 1 KiB. The shards have 16 KiB. Half of them change nodes, and the nodes' TCP goes over loopback.
AND_A_SHUFFLE = """
    import dask.array, distributed, pathlib
    count = lambda name: int(pathlib.Path("/sys/class", name).read_text())
    counts = lambda: (count("infiniband/rxe0/ports/1/hw_counters/sent_pkts"), count("net/lo/statistics/tx_bytes"))
    rows = dask.array.arange(2**22, chunks=2**17, dtype="f8").reshape(32, -1).persist()
    distributed.wait(rows)
    before = counts()
    columns = rows.rechunk((32, 2**11), method="p2p", block_size_limit=1).persist()
    distributed.wait(columns)
    packets, over_tcp = (after - earlier for after, earlier in zip(counts(), before))
    shared = ibstack.broadcast(block)
    copies = client.gather([client.submit(numpy.sum, shared, workers=[w], pure=False) for w in client.nthreads()])
    started = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.shuffles_started)
    is_right = (columns.compute().ravel() == numpy.arange(2**22)).all() and copies == [block.sum()] * 2
    print(is_right and started == {"node": 1}, packets * 1024 / (rows.nbytes / 2), over_tcp / (rows.nbytes / 2))
"""
MAIN_JOB = SCATTER_AND_GATHER + AND_THEIR_LANES + AND_A_SHUFFLE
FORKED_RUN = Path(__file__).with_name("forked_run.py")
# On ucx:// the scheduler and both workers spin, and would leave a client little of the guest's CPU.
GIVING_WAY = ("--prologue", "renice 19 $$; until echo 19 >/proc/self/autogroup; do sleep 0.2; done")
PACKETS_OF_SCATTER_AND_GATHER = 4 * 4 * 2**20 // 4096


def run_over_verbs(guest, script, *options):
    status = guest.ibstack_json("submit", "--wait", *TWO_NODES, *options)
    assert [(node["interface"], node["transport"]) for node in status["nodes"]] == [("ib0", "RDMA on rxe0:1")] * 2
    before = guest.packets()
    output = guest.run("apptainer", "exec", guest.image, "python", "-c", script).stdout.splitlines()
    assert guest.packets() - before > PACKETS_OF_SCATTER_AND_GATHER
    return output


def assert_verify_names_verbs(guest):
    paths = guest.ibstack_json("verify", "--size", "1MiB")["paths"]
    assert [path["path"] for path in paths] == ["client to worker", "client to scheduler", "worker to worker"]
    for path in paths:
        assert (path["rdma_expected"], path["rdma_used"]) == (True, True)
        assert {"transport": "rc_verbs", "device": "rxe0:1"} in path["transports"]


def assert_the_main_job_used_verbs(lines):
    lanes = "[('rc_verbs', 'rxe0:1')]"
    *output, shuffle = lines
    assert output == ["[True, True]", lanes, "True", lanes]
    is_right, over_verbs, over_tcp = shuffle.split()
    print("Of a shuffle's bytes between nodes, over verbs and over TCP:", over_verbs, over_tcp)
    assert (is_right, float(over_verbs) >= 0.9, float(over_tcp) <= 0.1) == ("True", True, True)


def test_the_main_job_moves_its_data_over_rc_verbs(booted_guest):
    """The next test does the same through `ibstack submit` and Slurm, which takes three times as long."""
    before = booted_guest.packets()
    result = booted_guest.python("-c", FORKED_RUN.read_text(), MAIN_JOB)
    assert booted_guest.packets() - before > PACKETS_OF_SCATTER_AND_GATHER
    assert "Starting 1 worker on 198.18.0.1, RDMA on rxe0:1" in result.stderr
    assert_the_main_job_used_verbs(result.stdout.splitlines())


@pytest.mark.slow
def test_a_submitted_run_uses_rc_verbs_and_verify_says_so(guest):
    assert_the_main_job_used_verbs(run_over_verbs(guest, MAIN_JOB, "--rdma", "require", "--no-contain"))
    assert_verify_names_verbs(guest)


@pytest.mark.slow
def test_ucx_moves_data_over_rc_verbs(two_cpu_guest):
    output = run_over_verbs(two_cpu_guest, SCATTER_AND_GATHER, "--protocol", "ucx", "--contain", *GIVING_WAY)
    assert output == ["[True, True]"]
    assert_verify_names_verbs(two_cpu_guest)


@pytest.mark.slow
def test_kills_and_cancellations_over_rc_verbs(guest):
    result = guest.as_root(f"cd {REPOSITORY}; timeout 400 {sys.executable} -B -m tests.verbs.rough_transfers")
    assert result.stdout.split() == ["rc_verbs", "survived"]
