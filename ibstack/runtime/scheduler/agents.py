"""The scheduler's side of its line to each node's agent. The line is TLS whatever the run's protocol."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm, CommClosedError
from distributed.scheduler import WorkerState

from ibstack.core.records import decode
from ibstack.core.run.files import NodeState
from ibstack.runtime.messages import News, Request, Welcome, node_of

PING_SECONDS = 5


@dataclass
class _Line:
    comm: Comm
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def ask(self, message: Request) -> Any:
        async with self.lock:
            await self.comm.write(message)
            return await self.comm.read()

    async def tell(self, message: Request) -> None:
        with suppress(CommClosedError):
            await self.ask(message)


class AgentConnections(SchedulerPlugin):
    name = "ibstack-nodes"

    def __init__(self) -> None:
        self.connected: dict[str, _Line] = {}
        self.reports: dict[str, NodeState] = {}
        """Of every node that has ever called in."""
        self.workers: defaultdict[str, set[str]] = defaultdict(set)
        """Addresses, by node."""
        self.retired: defaultdict[str, set[str]] = defaultdict(set)
        """Names of workers that were sent away on purpose, by node."""
        self.nanny_plugins: dict[str, bytes] = {}
        self.clients_seen = 0

    async def start(self, scheduler: Scheduler) -> None:
        self.nanny_plugins = scheduler.nanny_plugins

    async def serve(self, comm: Comm, patience: float) -> None:
        """Holds one agent's connection. The pings tell each end that the other is alive."""
        name = ""
        with suppress(CommClosedError, asyncio.TimeoutError):
            report = decode(NodeState, await comm.read())
            await comm.write(Welcome(plugins=dict(self.nanny_plugins)))
            self.reports[name := report.node] = report
            line = self.connected[name] = _Line(comm)
            while True:
                await asyncio.sleep(PING_SECONDS)
                news: News = await asyncio.wait_for(line.ask({"op": "ping"}), patience)
                self.reports[name] = replace(report, restarts=news["restarts"], gpu_workers=list(news["gpu_workers"]))
        self.connected.pop(name, None)
        comm.abort()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        name = scheduler.workers[worker].name
        self.workers[node_of(name)].add(worker)
        self.retired[node_of(name)].discard(str(name))

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        self.clients_seen += 1

    def note_departure(self, worker: WorkerState | None, *, expected: bool) -> None:
        if worker:
            self.workers[node_of(worker.name)].discard(worker.address)
            if expected:
                self.retired[node_of(worker.name)].add(str(worker.name))

    def has_agent(self, worker: WorkerState) -> bool:
        return node_of(worker.name) in self.connected

    async def restart_named(self, names: Iterable[object]) -> None:
        by_node = defaultdict(list)
        for name in names:
            by_node[node_of(name)].append(str(name))
        await asyncio.gather(*(self.connected[n].tell({"op": "restart", "names": some}) for n, some in by_node.items()))

    async def ask_agents(self, workers: list[WorkerState], message: Request) -> dict[str, Any]:
        """Each agent answers once, for all of its workers."""
        names = list({node_of(worker.name) for worker in workers})
        replies = dict(zip(names, await asyncio.gather(*(self.connected[n].ask(message) for n in names)), strict=True))
        return {worker.address: replies[node_of(worker.name)] for worker in workers}

    async def dismiss(self, names: Iterable[str]) -> None:
        telling = asyncio.gather(
            *(self.connected.pop(name).tell({"op": "leave"}) for name in names if name in self.connected)
        )
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(telling, 5)

    def drop(self, names: Iterable[str]) -> None:
        """For nodes that are known to be dead, though their connections may look open."""
        for name in names:
            if line := self.connected.pop(name, None):
                line.comm.abort()

    async def before_close(self) -> None:
        # Dask would log a traceback for each connection that is still busy, though the end is in good order.
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.CRITICAL)
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)
        await self.dismiss(list(self.connected))
