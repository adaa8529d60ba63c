"""Dask's scheduler, with node agents in the place of nannies."""

import asyncio
import gc
import pickle
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import dask.config
from distributed.core import Status
from distributed.scheduler import WorkerState

from ibstack.runtime.dask_internals.dashboard_guard import DashboardGuard
from ibstack.runtime.dask_internals.scheduler import ScalableScheduler
from ibstack.runtime.dask_internals.shuffle_fit import shuffle_misfit
from ibstack.runtime.messages import node_of
from ibstack.runtime.scheduler.agents import AgentConnections
from ibstack.runtime.scheduler.restarting import (
    RESTART_STIMULUS,
    NamesByNode,
    end_hung_workers,
    forget_users_modules,
    names_by_node,
    restart_on_nodes,
)
from ibstack.runtime.scheduler.task_times import TaskTimes

if TYPE_CHECKING:
    from ibstack.runtime.dask_internals.shuffle_scheduler import NodeShuffles

_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_PLUGIN_RESTART_SECONDS = 120
_RESTART_AT_LIFETIME = "distributed.worker.lifetime.restart"
_NO_PROFILER = (
    "Profiles are empty, because ibstack switches Dask's profiler off. "
    "Submit with --dask distributed.worker.profile.enabled=true."
)


def tune_garbage_collector() -> None:
    """Call once the scheduler has started. By Python's defaults it would scan all workers again every few hundred joins."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()


class RunScheduler(ScalableScheduler):
    def __init__(self, dashboard_secret: str = "", shuffle: str = "node", **options: Any):
        self.agents, self.dashboard_secret = AgentConnections(), dashboard_secret
        self.task_times = TaskTimes()
        self.on_departure: Callable[[WorkerState, bool], None] = lambda *_: None
        """Called with each worker that leaves, and whether that was expected."""
        super().__init__(plugins=[self.agents], **options)
        self._shuffles: NodeShuffles | None = None
        if not shuffle_misfit():
            from ibstack.runtime.dask_internals import shuffle_scheduler

            self._shuffles = shuffle_scheduler.NodeShuffles(self)
        self.use_shuffle(shuffle)
        if dashboard_secret:  # The loop has not run since the port was opened, so no request has come in.
            self.http_server.request_callback = DashboardGuard(self.http_application, dashboard_secret)
        if not dask.config.get("distributed.worker.profile.enabled"):
            for name in ("profile", "performance_report"):
                self.handlers[name] = self._warning_of_no_profiler(self.handlers[name])

    def use_shuffle(self, shuffle: str) -> None:
        """`node` or `dask`, for the shuffles that start from now on."""
        self._wanted_shuffle = shuffle
        if self._shuffles:
            self._shuffles.is_wanted = shuffle == "node"

    @property
    def shuffles_started(self) -> Counter[str]:
        """By `node` and `dask`."""
        return self._shuffles.started if self._shuffles else Counter()

    def shuffle_in_force(self) -> str:
        return self._wanted_shuffle if self._shuffles and not self._shuffles.without_store else "dask"

    def notes(self) -> list[str]:
        """For `ibstack status`, for as long as they hold."""
        if not self._shuffles and self._wanted_shuffle == "node":
            return [
                f"Rechunks and joins use Dask's own shuffle: ibstack's does not fit this Dask ({shuffle_misfit()})."
            ]
        if self._shuffles and self._shuffles.last_obstacle:
            return [f"A shuffle ran as Dask's own, which is slower, because {self._shuffles.last_obstacle}."]
        return []

    def workers_on(self, nodes: Iterable[str]) -> list[WorkerState]:
        return self.agents.workers_on(nodes)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        at_lifetime = stimulus_id.startswith("worker-close-gracefully")
        returns = stimulus_id.startswith(RESTART_STIMULUS) or (at_lifetime and dask.config.get(_RESTART_AT_LIFETIME))
        if address in self.workers and self.status == Status.running:
            self.on_departure(self.workers[address], expected)
        self.agents.note_departure(self.workers.get(address), for_good=expected and not returns)
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    def handle_task_finished(self, key: Any, worker: str, stimulus_id: str, **options: Any) -> None:
        if task := self.tasks.get(key):
            for span in options.get("startstops", ()):
                if span["action"] == "compute" and worker in self.workers:
                    report = self.agents.reports.get(node_of(self.workers[worker].name))
                    self.task_times.add(task.prefix.name, report.host if report else "", span["stop"] - span["start"])
        super().handle_task_finished(key, worker, stimulus_id, **options)

    def identity(self, *arguments: Any, **options: Any) -> Any:
        """A client refuses to restart a worker that names no nanny."""
        identity = super().identity(*arguments, **options)
        for address, described in identity["workers"].items():
            if self.agents.has_agent(self.workers[address]):
                described["nanny"] = f"agent of node {node_of(described['name'])}"
        return identity

    async def restart(self, **options: Any) -> None:
        forget_users_modules()
        await super().restart(**options)

    async def restart_workers(
        self,
        workers: list[str] | None = None,
        *,
        timeout: float = 30,
        wait_for_workers: bool = True,
        on_error: Any = "raise",
        **options: Any,
    ) -> Any:
        chosen = [self.workers[a] for a in (self.workers if workers is None else workers) if a in self.workers]
        ours = [worker for worker in chosen if self.agents.has_agent(worker)]
        others = [worker.address for worker in chosen if not self.agents.has_agent(worker)]
        # With no names an agent takes all of its workers, those that have yet to join too.
        names: NamesByNode = dict.fromkeys(self.agents.connected) if workers is None else names_by_node(ours)
        outcome = {}
        if options["stimulus_id"].startswith("check-worker-ttl"):
            await end_hung_workers(self, self.agents, ours)
        else:
            outcome = await restart_on_nodes(self, self.agents, names, timeout, wait=wait_for_workers, refresh=True)
        if late := [address for address, word in outcome.items() if word != "OK" and on_error == "raise"]:
            raise TimeoutError(f"{len(late)} of {len(outcome)} workers were not back after {timeout} s.")
        if others:
            limits: Any = {"timeout": timeout, "wait_for_workers": wait_for_workers, "on_error": on_error}
            return outcome | await super().restart_workers(others, **limits, **options)
        return outcome

    async def broadcast(
        self,
        *,
        msg: Any,
        workers: Collection[str] | None = None,
        hosts: Collection[str] | None = None,
        nanny: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        if not nanny:
            return await super().broadcast(msg=msg, workers=workers, hosts=hosts, **options)
        everyone = workers is None and hosts is None
        chosen = [
            w for w in self.workers.values() if everyone or w.address in (workers or ()) or w.host in (hosts or ())
        ]
        ours = [worker for worker in chosen if self.agents.has_agent(worker)]
        # A plugin is for nodes whose workers have yet to join, too.
        nodes = self.agents.connected if msg["op"].startswith("plugin") else names_by_node(ours)
        answers = await self.agents.ask(dict.fromkeys(nodes, msg))
        restarting = [node for node, answer in answers.items() if isinstance(answer, dict) and answer.pop("restart", 0)]
        await restart_on_nodes(
            self, self.agents, dict.fromkeys(restarting), _PLUGIN_RESTART_SECONDS, wait=True, refresh=False
        )
        replies = {w.address: answers[node_of(w.name)] for w in ours if node_of(w.name) in answers}
        with_nanny = [w.address for w in chosen if w.nanny and w.address in self.workers]
        return replies | await super().broadcast(msg=msg, workers=with_nanny, nanny=True, **options)

    def _warning_of_no_profiler(self, handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def handle(**options: Any) -> Any:
            self.log_event("warn", {"message": pickle.dumps(_NO_PROFILER), "category": pickle.dumps(UserWarning)})
            await asyncio.sleep(0.1)  # The warning takes another connection, and a script may end with the answer.
            return await handler(**options)

        return handle
