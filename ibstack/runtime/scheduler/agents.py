"""The scheduler's side of its line to each node's agent. The line is TLS whatever the run's protocol."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm, CommClosedError
from distributed.core import Status
from distributed.scheduler import WorkerState

from ibstack.core.records import decode
from ibstack.core.run.files import NodeState
from ibstack.runtime.messages import NodeUpdate, Reply, Request, Welcome, node_of

PING_SECONDS = 5
_SILENCE_KEY = "distributed.comm.timeouts.tcp"


class _Line:
    def __init__(self, comm: Comm):
        self.comm = comm
        self.quiet_seconds = 0
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, message: Request) -> Any:
        """Returns the agent's answer, or None if the connection breaks first."""
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self.comm.write({**message, "number": number})
            return await answer
        except CommClosedError:
            return None
        finally:
            del self._waiting[number]

    async def listen(self) -> None:
        with suppress(CommClosedError):
            while True:
                reply: Reply = await self.comm.read()
                self.quiet_seconds = 0
                if (answer := self._waiting.get(reply["number"])) and not answer.done():
                    answer.set_result(reply["answer"])
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(None)


class AgentConnections(SchedulerPlugin):
    name = "ibstack-nodes"

    def __init__(self) -> None:
        self.connected: dict[str, _Line] = {}
        self.reports: dict[str, NodeState] = {}
        """The latest report of every node that has ever connected."""
        self._workers: defaultdict[str, dict[str, WorkerState]] = defaultdict(dict)
        """By node, then by address."""
        self.retired: defaultdict[str, set[str]] = defaultdict(set)
        """Names of workers that were sent away on purpose, by node."""
        self.nanny_plugins: dict[str, bytes] = {}
        self.clients_seen = 0
        self.on_news: Callable[[NodeState, NodeUpdate], None] = lambda *_: None

    async def start(self, scheduler: Scheduler) -> None:
        self.nanny_plugins = scheduler.nanny_plugins

    async def serve(self, comm: Comm) -> None:
        """Holds one agent's connection. The pings tell each end that the other is alive."""
        try:
            report = decode(NodeState, await comm.read())
            self.reports[report.node] = report
            # No await comes between these two, so that each plugin reaches the agent either here or later.
            line = self.connected.setdefault(report.node, _Line(comm))
            await comm.write(Welcome(plugins=dict(self.nanny_plugins)))
        except CommClosedError:
            self.drop(name for name, line in list(self.connected.items()) if line.comm is comm)
            return
        listening, pinging = asyncio.create_task(line.listen()), asyncio.create_task(self._ping(line, report))
        # The kernel of a frozen node keeps its connections open. Counted in turns, so a busy scheduler blames no node.
        while not listening.done() and line.quiet_seconds <= parse_timedelta(dask.config.get(_SILENCE_KEY)):
            await asyncio.wait([listening], timeout=PING_SECONDS)
            line.quiet_seconds += PING_SECONDS
        pinging.cancel()
        self.connected.pop(report.node, None)
        comm.abort()

    async def _ping(self, line: _Line, report: NodeState) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            await self._take_news(line, report)

    async def _take_news(self, line: _Line, report: NodeState) -> None:
        news: NodeUpdate | None = await line.ask({"op": "ping"})
        if news:
            gpu_workers = list(news["gpu_workers"])
            self.reports[report.node] = replace(report, restarts=news["restarts"], gpu_workers=gpu_workers)
            self.on_news(report, news)

    async def take_last_news(self) -> None:
        asking = asyncio.gather(*(self._take_news(line, self.reports[node]) for node, line in self.connected.items()))
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asking, 2)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        joined = scheduler.workers[worker]
        self._workers[node_of(joined.name)][worker] = joined
        self.retired[node_of(joined.name)].discard(str(joined.name))

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        self.clients_seen += 1

    def note_departure(self, worker: WorkerState | None, *, for_good: bool) -> None:
        if worker:
            self._workers[node_of(worker.name)].pop(worker.address, None)
            if for_good:
                self.retired[node_of(worker.name)].add(str(worker.name))

    def workers_on(self, nodes: Iterable[str]) -> list[WorkerState]:
        workers = (worker for node in nodes for worker in self._workers[node].values())
        return [worker for worker in workers if worker.status != Status.closed]

    def has_agent(self, worker: WorkerState) -> bool:
        """Whether an agent looks after this worker, in the place of a nanny."""
        return not worker.nanny and node_of(worker.name) in self.connected

    async def ask(self, requests: Mapping[str, Request]) -> dict[str, Any]:
        """Sends each node its request, and returns the answers by node. A node that is lost meanwhile is left out."""
        lines = {node: self.connected[node] for node in requests if node in self.connected}
        answers = await asyncio.gather(*(line.ask(requests[node]) for node, line in lines.items()))
        return {node: answer for node, answer in zip(lines, answers, strict=True) if answer is not None}

    async def dismiss(self, names: Iterable[str]) -> None:
        telling = asyncio.gather(
            *(self.connected.pop(name).ask({"op": "leave"}) for name in names if name in self.connected)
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
