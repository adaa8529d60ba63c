"""The scheduler's part: keeps each broadcast in a file with no name, and tells each node from whom to fetch it."""

import asyncio
import os
import tempfile
from dataclasses import dataclass, field
from typing import IO, Any

import dask.config
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.core import Status

from ibstack.comm import bulk
from ibstack.runtime.broadcast.packing import padded, starts_of
from ibstack.runtime.dask_internals.shared_values import ValueFreed, quiet_if_freed
from ibstack.runtime.exchange.store import write_all

SCHEDULER = ""
"""Stands for the scheduler in a list of sources. The other sources are workers' addresses."""


@dataclass
class _Broadcast:
    file: IO[bytes]
    sizes: list[int]
    client: str
    uploaded: int = 0
    """The file is complete up to here."""
    ahead: dict[int, int] = field(default_factory=dict)
    """The starts and ends of slices that came before their turn."""
    sources: list[str] = field(default_factory=lambda: [SCHEDULER])
    turns: dict[str, str] = field(default_factory=dict)
    """The source of each worker that is fetching. A source serves one at a time, so the copies double each round."""
    holders: set[str] = field(default_factory=set)
    has_grown: asyncio.Event = field(default_factory=asyncio.Event)
    turns_changed: asyncio.Event = field(default_factory=asyncio.Event)


def _wake(waiting: asyncio.Event) -> None:
    waiting.set()
    waiting.clear()


class Origin(SchedulerPlugin):
    name = "ibstack-broadcast"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._broadcasts: dict[Any, _Broadcast] = {}
        for handler in (self.begin, self.write, self.hold, self.take_turn, self.end_turn, self.read):
            scheduler.handlers[f"ibstack_broadcast_{handler.__name__}"] = handler

    def _find(self, key: str) -> _Broadcast:
        if key not in self._broadcasts:
            raise ValueFreed(key)
        return self._broadcasts[key]

    def begin(self, key: str, sizes: list[int], client: str) -> None:
        file = tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None), buffering=0)  # noqa: SIM115
        try:
            os.posix_fallocate(file.fileno(), 0, starts_of(sizes)[-1])
        except OSError:
            file.close()
            raise
        self._broadcasts[key] = _Broadcast(file, list(sizes), client)

    def write(self, key: str, piece: list[tuple[int, memoryview]]) -> None:
        broadcast = self._broadcasts[key]
        for start, data in piece:
            write_all(broadcast.file.fileno(), [view := memoryview(data)], start)
            broadcast.ahead[start] = start + padded(len(view))
        while broadcast.uploaded in broadcast.ahead:
            broadcast.uploaded = broadcast.ahead.pop(broadcast.uploaded)
        _wake(broadcast.has_grown)

    @quiet_if_freed
    async def hold(self, key: str, worker: str) -> list[int]:
        broadcast = self._find(key)
        broadcast.holders.add(worker)
        return broadcast.sizes

    @quiet_if_freed
    async def take_turn(self, key: str, worker: str) -> str:
        while worker in self._scheduler.workers:
            broadcast = self._find(key)
            busy = set(broadcast.turns.values())
            for source in reversed(broadcast.sources):  # the scheduler last: it has other work
                if source not in busy:
                    broadcast.turns[worker] = source
                    return source
            await broadcast.turns_changed.wait()
        raise ValueFreed(f"{worker} has left")

    def end_turn(self, key: str, worker: str, succeeded: bool) -> None:
        if (broadcast := self._broadcasts.get(key)) and worker in broadcast.turns:
            source = broadcast.turns.pop(worker)
            if succeeded:
                broadcast.sources.append(worker)
            elif source != SCHEDULER and source in broadcast.sources:
                broadcast.sources.remove(source)
            _wake(broadcast.turns_changed)

    @quiet_if_freed
    async def read(self, comm: Comm, key: str, start: int, size: int) -> Status:
        """The first node fetches while the client still sends."""
        while (broadcast := self._find(key)).uploaded < start + size:
            await broadcast.has_grown.wait()
        data = bulk.spare_buffer(size)
        if os.preadv(broadcast.file.fileno(), [data], start) != size:
            raise OSError(f"the scheduler's file of {key} is too short")
        return await bulk.answer(comm, data)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **options: Any) -> None:
        if key not in self._broadcasts:
            return
        if finish == "memory":
            asyncio.get_running_loop().call_soon(self._spread, key)
        elif finish == "forgotten":
            self._forget(key)
        elif finish == "released" and not self._scheduler.tasks[key].who_wants:
            self._free_nodes(key)  # The file stays while a result that may have to be made again depends on it.

    def _spread(self, key: str) -> None:
        """Has every worker map the broadcast. Otherwise tasks would crowd on the one worker that has it."""
        if (task := self._scheduler.tasks.get(key)) and task.who_has:
            for worker in self._scheduler.running - task.who_has:
                self._scheduler.request_acquire_replicas(worker.address, [key], stimulus_id=f"spread-{key}")

    def _free_nodes(self, key: str) -> None:
        broadcast = self._broadcasts[key]
        for worker in broadcast.holders & self._scheduler.workers.keys():
            self._scheduler.worker_send(worker, {"op": "ibstack-broadcast-free", "key": key})
        broadcast.holders, broadcast.sources = set(), [SCHEDULER]

    def _forget(self, key: str) -> None:
        self._free_nodes(key)
        broadcast = self._broadcasts.pop(key)
        broadcast.file.close()
        _wake(broadcast.has_grown)
        _wake(broadcast.turns_changed)

    def remove_worker(self, scheduler: Scheduler, worker: str, **options: Any) -> None:
        for broadcast in self._broadcasts.values():
            broadcast.turns.pop(worker, None)
            broadcast.holders.discard(worker)
            broadcast.sources = [source for source in broadcast.sources if source != worker]
            _wake(broadcast.turns_changed)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """Forgets the broadcasts that this client had not finished sending."""
        for key, broadcast in list(self._broadcasts.items()):
            if broadcast.client == client and key not in scheduler.tasks:
                self._forget(key)

    def restart(self, scheduler: Scheduler) -> None:
        for key in list(self._broadcasts):
            self._forget(key)
