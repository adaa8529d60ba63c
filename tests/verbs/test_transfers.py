"""The main job over a real verbs device, started by real Slurm. Soft-RoCE says nothing about speed."""

import sys

from tests.lab.accounts import REPOSITORY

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
# On ucx:// the scheduler and both workers spin, and would leave a client little of the guest's two CPUs.
GIVING_WAY = ("--prologue", "renice 19 $$; until echo 19 >/proc/self/autogroup; do sleep 0.2; done")
PACKETS_OF_SCATTER_AND_GATHER = 4 * 4 * 2**20 // 4096


def run_and_verify(guest, script, *options):
    status = guest.ibstack_json("submit", "--wait", *TWO_NODES, *options)
    assert [(node["interface"], node["transport"]) for node in status["nodes"]] == [("ib0", "RDMA on rxe0:1")] * 2
    before = guest.packets()
    output = guest.run("apptainer", "exec", guest.image, "python", "-c", script).stdout.splitlines()
    assert guest.packets() - before > PACKETS_OF_SCATTER_AND_GATHER
    paths = guest.ibstack_json("verify", "--size", "1MiB")["paths"]
    assert [path["path"] for path in paths] == ["client to worker", "client to scheduler", "worker to worker"]
    for path in paths:
        assert (path["rdma_expected"], path["rdma_used"]) == (True, True)
        assert {"transport": "rc_verbs", "device": "rxe0:1"} in path["transports"]
    return output


def test_tls_ucx_moves_data_over_rc_verbs(guest):
    lanes = "[('rc_verbs', 'rxe0:1')]"
    output = run_and_verify(guest, SCATTER_AND_GATHER + AND_THEIR_LANES, "--rdma", "require", "--no-contain")
    assert output == ["[True, True]", lanes, "True", lanes]


def test_ucx_moves_data_over_rc_verbs(guest):
    assert run_and_verify(guest, SCATTER_AND_GATHER, "--protocol", "ucx", "--contain", *GIVING_WAY) == ["[True, True]"]


def test_kills_and_cancellations_over_rc_verbs(guest):
    result = guest.as_root(f"cd {REPOSITORY}; timeout 400 {sys.executable} -B -m tests.verbs.rough_transfers")
    assert result.stdout.split() == ["rc_verbs", "survived"]
