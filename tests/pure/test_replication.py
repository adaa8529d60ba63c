"""Replication ends, whatever becomes of the copies."""

import asyncio
from types import MethodType

from distributed import Client, Scheduler, Worker

from ibstack.runtime.dask_internals.replication import replicate


def test_it_ends_though_each_copy_is_dropped_at_once():
    async def copies_made():
        place = {"dashboard_address": "127.0.0.1:0"}
        async with (
            Scheduler(protocol="inproc", **place) as scheduler,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            workers = [await Worker(scheduler.address, nthreads=1, **place) for _ in range(4)]
            future, filled = await client.scatter(b"x"), []

            async def fill_and_drop(self, address, who_has):
                missed = await Scheduler.gather_on_worker(self, address, who_has)
                filled.append(address)
                await self.delete_worker_data(address, list(who_has), "memory manager")
                return missed

            scheduler.gather_on_worker = MethodType(fill_and_drop, scheduler)
            await asyncio.wait_for(replicate(scheduler, [future.key]), 20)
            await asyncio.gather(*(worker.close() for worker in workers))
            return filled

    filled = asyncio.run(copies_made())
    assert len(filled) == len(set(filled)) == 3
