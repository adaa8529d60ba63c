"""Dask's own classes on tls-ucx://, with no Slurm and nothing else of ibstack."""

import asyncio
import logging

import dask.array as da
import dask.datasets
import numpy as np
import pytest
from distributed import Client, LocalCluster, Nanny, Scheduler, Worker
from distributed.comm import Comm

from benchmarks.kills import survive_faults
from tests.comm.peers import MIB, block, security


def ways_used():
    from distributed.comm import Comm

    return {comm.route().medium for comm in Comm._instances if not comm.closed() and comm.route().lanes}


async def test_scheduler_worker_nanny_and_client():
    keys = {"security": security(), "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with (
        Scheduler(protocol="tls-ucx", **keys) as scheduler,
        Worker(scheduler.address, nthreads=1, **keys) as worker,
        Nanny(scheduler.address, nthreads=1, **keys) as nanny,
        Client(scheduler.address, security=security(), asynchronous=True) as client,
    ):
        assert {address.split(":")[0] for address in (worker.address, nanny.address, *scheduler.workers)} == {"tls-ucx"}
        for direct in (True, False):
            data = await client.scatter(block(MIB), workers=[worker.address], direct=direct, hash=False)
            doubled = client.submit(np.add, data, data, workers=[nanny.worker_address])
            assert (await client.gather(doubled, direct=direct) == block(MIB) * 2).all()
        assert list((await client.run(ways_used)).values()) == [{"shared memory"}] * 2
    for comm in list(Comm._instances):
        comm.abort()


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
    }
    with LocalCluster(protocol="tls-ucx", security=security(), host="127.0.0.1", **options) as local:
        yield local


def test_p2p_shuffle_and_rechunk(cluster):
    frame = dask.datasets.timeseries("2000-01-01", "2000-01-05", dtypes={"id": int, "x": float}, seed=1)
    expected = frame.compute(scheduler="sync").groupby("id").size()
    with Client(cluster) as client:
        shuffled = frame.shuffle("id", shuffle_method="p2p").map_partitions(lambda part: part.groupby("id").size())
        assert shuffled.compute().sort_index().equals(expected)
        array = da.arange(2**22, chunks=2**20).reshape(2048, 2048)
        assert (array.rechunk((2048, 512), method="p2p").compute() == np.arange(2**22).reshape(2048, 2048)).all()
        assert list(client.run(ways_used).values()) == [{"shared memory"}] * 2


def test_several_clients_in_one_process(cluster):
    with Client(cluster.scheduler_address, security=security()) as first, Client(cluster) as second:
        futures = [
            (client, client.scatter(block(MIB, seed), direct=True)) for seed, client in enumerate((first, second))
        ]
        for seed, (client, future) in enumerate(futures):
            assert (client.gather(future, direct=True) == block(MIB, seed)).all()


@pytest.mark.slow
def test_workers_killed_at_random_leave_no_survivor_stuck():
    outcome = asyncio.run(survive_faults(count=15, seed=1))
    assert (outcome.faults.total(), outcome.stuck, outcome.wrong, outcome.corrupt) == (15, 0, 0, 0)
    assert outcome.computations > 0 and outcome.arrays > 0
