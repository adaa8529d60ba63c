"""A worker's part: maps its node's copy of a broadcast where Dask would fetch a copy for this worker alone."""

import asyncio
from functools import partial
from typing import Any

from distributed import WorkerPlugin, get_worker
from distributed.comm import Comm
from distributed.core import Status, send_recv

from ibstack.comm import bulk
from ibstack.runtime.broadcast.node_copy import NodeCopy, is_memory_file, obtain
from ibstack.runtime.broadcast.origin import SCHEDULER
from ibstack.runtime.broadcast.packing import PIECE_BYTES, move_all, starts_of, unpack
from ibstack.runtime.dask_internals.shared_values import SharedValue, ValueFreed, quiet_if_freed, share_values
from ibstack.runtime.exchange.store import map_range, write_all

KEY_PREFIX = "broadcast-ibstack-"


class Holder(WorkerPlugin):
    """It keeps a copy until the scheduler frees it, though Dask drops a replica that no task waits for."""

    name = "ibstack-broadcast"
    idempotent = True

    def setup(self, worker: Any) -> None:
        self._worker = worker
        self._copies: dict[str, asyncio.Task[tuple[NodeCopy, SharedValue]]] = {}
        worker.handlers["ibstack_broadcast_read"] = self._read
        worker.stream_handlers["ibstack-broadcast-free"] = self._free
        share_values(worker, KEY_PREFIX, self.open)

    def teardown(self, worker: Any) -> None:
        for key in list(self._copies):
            self._free(key)

    async def open(self, key: str) -> SharedValue:
        if not (opening := self._copies.get(key)):
            opening = self._copies[key] = asyncio.create_task(self._map(key))
            opening.add_done_callback(partial(self._forget_if_failed, key))
        return (await asyncio.shield(opening))[1]

    def _forget_if_failed(self, key: str, opening: asyncio.Task[tuple[NodeCopy, SharedValue]]) -> None:
        if (opening.cancelled() or opening.exception()) and self._copies.get(key) is opening:
            del self._copies[key]

    async def _map(self, key: str) -> tuple[NodeCopy, SharedValue]:
        sizes = await self._worker.scheduler.ibstack_broadcast_hold(key=key, worker=self._worker.address)
        total, store = starts_of(sizes)[-1], getattr(self._worker, "ibstack_store", None)
        folder = store.folder if store and store.is_on_local_disk else None
        copy = await obtain(key, total, folder, partial(self._fetch, key, total))
        try:
            return copy, SharedValue(key, await asyncio.to_thread(unpack, copy.memory, sizes))
        except BaseException:
            copy.close()
            raise

    async def _fetch(self, key: str, total: int, descriptor: int) -> None:
        scheduler, who = self._worker.scheduler, {"key": key, "worker": self._worker.address}

        async def fetch_piece(peer: str, start: int) -> None:
            size = min(PIECE_BYTES, total - start)
            async with bulk.borrowed(self._worker.rpc, peer) as comm:
                await send_recv(comm, op="ibstack_broadcast_read", key=key, start=start, size=size)
                if bulk.uses_rdma(comm) and is_memory_file(descriptor):
                    await bulk.receive(comm, map_range(descriptor, start, size))
                else:
                    await bulk.receive(comm, data := bulk.spare_buffer(size))
                    write_all(descriptor, [data], start)

        succeeded = False
        while not succeeded:
            source = await scheduler.ibstack_broadcast_take_turn(**who)
            peer = scheduler.address if source == SCHEDULER else source
            try:
                await move_all(range(0, total, PIECE_BYTES), partial(fetch_piece, peer))
                succeeded = True
            except (OSError, ValueFreed):
                if source == SCHEDULER:
                    raise
            finally:
                await scheduler.ibstack_broadcast_end_turn(**who, succeeded=succeeded)

    @quiet_if_freed
    async def _read(self, comm: Comm, key: str, start: int, size: int) -> Status:
        if key not in self._copies:
            raise ValueFreed(key)
        copy, _ = await asyncio.shield(self._copies[key])
        return await bulk.answer(comm, copy.piece(start, size))

    def _free(self, key: str) -> None:
        if opening := self._copies.pop(key, None):
            opening.add_done_callback(_close)


def _close(opening: asyncio.Task[tuple[NodeCopy, SharedValue]]) -> None:
    if not opening.cancelled() and not opening.exception():
        opening.result()[0].close()


async def open_here(token: str) -> SharedValue:
    """The task behind a broadcast's Future. Any worker can run it again."""
    holder: Any = get_worker().plugins[Holder.name]
    value: SharedValue = await holder.open(KEY_PREFIX + token)
    return value
