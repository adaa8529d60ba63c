"""The main job over a real verbs device, started by real Slurm. Soft-RoCE says nothing about speed."""

import pytest

TWO_NODES = ("--workers", "2", "--workers-per-node", "1", "--exclusive")
SCATTER_AND_GATHER = """
import ibstack, numpy
with ibstack.connect() as client:
    block = numpy.arange(2**20, dtype="f8")
    copies = [client.scatter(block, direct=True, hash=False, workers=[w]) for w in client.nthreads()]
    print([bool((back == block).all()) for back in client.gather(copies, direct=True)])
"""


@pytest.mark.parametrize("contain", ["--contain", "--no-contain"])
def test_ucx_moves_data_over_the_device(guest, contain):
    status = guest.ibstack_json("submit", "--wait", "--protocol", "ucx", contain, *TWO_NODES)
    assert [(node["interface"], node["transport"]) for node in status["nodes"]] == [("ib0", "RDMA on rxe0:1")] * 2
    before = guest.packets()
    assert guest.run("apptainer", "exec", guest.image, "python", "-c", SCATTER_AND_GATHER).stdout == "[True, True]\n"
    assert guest.packets() - before > 4 * 8 * 2**20 // 4096
