"""The real scheduler and workers in one process, while workers leave."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from distributed import Client, Worker

from ibstack.runtime.dask_internals.worker import QuietWorker
from ibstack.runtime.scheduler.server import RunScheduler


@asynccontextmanager
async def cluster(size):
    async with AsyncExitStack() as stack:
        scheduler = RunScheduler(dashboard=False, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        await stack.enter_async_context(scheduler)
        workers = [await stack.enter_async_context(QuietWorker(scheduler.address, nthreads=1)) for _ in range(size)]
        yield scheduler, workers, await stack.enter_async_context(Client(scheduler.address, asynchronous=True))


def run(test):
    asyncio.run(asyncio.wait_for(test(), 60))


@pytest.mark.parametrize(("step", "direct"), [("gather", False), ("gather", True), ("update_data", False)])
def test_a_broadcast_ends_though_a_worker_dies_in_it(step, direct):
    async def test():
        async with cluster(4) as (scheduler, workers, client):
            victims = []

            def doomed(worker: Worker, stock):
                async def handle(**message):
                    if not victims:
                        victims.append(worker)
                        await scheduler.remove_worker(worker.address, stimulus_id="test")
                    answer = stock(**message)
                    return await answer if asyncio.iscoroutine(answer) else answer

                return handle

            for worker in workers:
                worker.handlers[step] = doomed(worker, worker.handlers[step])
            future = await client.scatter(b"data", broadcast=True, direct=direct)
            assert len(scheduler.tasks[future.key].who_has) == len(scheduler.workers) == 3
            assert await future == b"data"

    run(test)


def test_replicate_makes_and_keeps_the_number_asked_for_and_gives_up_on_what_cannot_be_copied():
    async def test():
        async with cluster(4) as (scheduler, workers, client):
            scheduler.extensions["amm"].stop()
            future = await client.scatter(1)
            for number, copies in ((3, 3), (9, 4), (1, 1)):
                await client.replicate(future, n=number)
                assert len(scheduler.tasks[future.key].who_has) == copies
            for worker in workers:
                worker.handlers["gather"] = lambda who_has: {"status": "partial-fail", "keys": list(who_has)}
            with pytest.raises(RuntimeError, match=f"cannot get a copy of '{future.key}'"):
                await client.replicate(future)

    run(test)


def test_workers_that_leave_together_hear_nothing_of_each_other():
    async def test():
        async with cluster(6) as (scheduler, workers, _):
            told, stock = [], scheduler.worker_send
            scheduler.worker_send = lambda worker, message: (
                told.append((worker, message["op"])),
                stock(worker, message),
            )
            await scheduler.remove_together([scheduler.workers[w.address] for w in workers[1:]], "test", expected=True)
            assert told == [(workers[0].address, "remove-worker")] * 5

    run(test)
