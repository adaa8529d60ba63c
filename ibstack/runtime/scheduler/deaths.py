"""Workers that have died: which task was the cause, and what a task's error says of them."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from distributed import KilledWorker
from distributed.scheduler import TaskState, WorkerState

from ibstack.core.run.files import NodeState
from ibstack.core.run.history import Death
from ibstack.core.units import format_size, plural
from ibstack.runtime.dask_internals.running_tasks import key_text
from ibstack.runtime.dask_internals.task_calls import describe_call
from ibstack.runtime.messages import WorkerDeath, node_of
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import Outcome, WorkerJob

_MOST_DEATHS = 500
# A job is judged within this time of losing its workers.
_JUDGING_SECONDS = 120
_NEWS_SECONDS = 0.15


class _Departure:
    """The scheduler sees a worker go. The cause comes afterwards, from its agent or from Slurm."""

    def __init__(self, worker: WorkerState):
        self.time, self.worker, self.memory_limit = time.time(), str(worker.name), worker.memory_limit
        # By the last heartbeat, and else by the deaths that each has seen before.
        tasks = sorted(worker.processing, key=lambda t: (t not in worker.executing, -t.suspicious, t.priority or ()))
        self.run_specs = {key_text(task.key): task.run_spec for task in tasks}
        self.death: Death | None = None

    def suspects(self, keys: Iterable[str]) -> dict[str, str | None]:
        return {key: describe_call(self.run_specs.get(key)) for key in keys}

    def likeliest(self) -> dict[str, str | None]:
        return self.suspects(list(self.run_specs)[:1])


class _Case(NamedTuple):
    death: Death
    suspects: dict[str, str | None]
    """The keys and calls of the tasks that were running."""


class Deaths:
    def __init__(self, scheduler: RunScheduler, run_name: str):
        self._scheduler, self._run_name = scheduler, run_name
        self.count = 0
        self._cases: list[_Case] = []
        self._departures: deque[_Departure] = deque()
        self._seen_by: WeakKeyDictionary[TaskState, list[_Departure]] = WeakKeyDictionary()
        self._asking: asyncio.Task[None] | None = None

    def note_departure(self, worker: WorkerState) -> None:
        """Of a worker that was not expected to leave, just before Dask removes it."""
        self._departures.append(left := _Departure(worker))
        while self._departures[0].time < left.time - _JUDGING_SECONDS:
            self._departures.popleft().run_specs.clear()
        for task in list(worker.processing):
            self._seen_by.setdefault(task, []).append(left)
            if task.suspicious >= self._scheduler.allowed_failures:
                self._scheduler.fail_task(task, self._killed_worker(task, worker), "ibstack-killed-worker")
        if not self._asking or self._asking.done():
            self._asking = asyncio.ensure_future(self._ask_agents())

    async def _ask_agents(self) -> None:
        """The task may kill its next worker before the agents' next report is due."""
        while self._departures and time.time() - self._departures[-1].time < 3 * _NEWS_SECONDS:
            await asyncio.sleep(_NEWS_SECONDS)
            await self._scheduler.agents.take_last_news()

    def _killed_worker(self, task: TaskState, worker: WorkerState) -> Exception:
        known = [(left.death, left.memory_limit) for left in self._seen_by[task] if left.death]
        words = f"Task {describe_call(task.run_spec) or repr(task.key)} was on {plural(task.suspicious + 1, 'worker')} that died."
        if of_memory := [(death, limit) for death, limit in known if death.is_of_memory]:
            death, limit = of_memory[-1]
            words += f" At least {len(of_memory)} ran out of memory, at a limit of {format_size(limit)}"
            is_other = death.call and not death.other_tasks and death.task != key_text(task.key)
            words += f", while running {death.call}." if is_other else "."
            words += " Give workers more memory, or give the task less to hold."
        elif known:
            words += f" Worker {known[-1][0].worker} {known[-1][0].cause}."
        else:
            words += " The usual cause is lack of memory."
        return _explained(
            task, worker, self._scheduler.allowed_failures, f"{words} `ibstack report {self._run_name}` has more."
        )

    def add_of_worker(self, node: NodeState, told: WorkerDeath, *, knows_tasks: bool) -> None:
        own = (left for left in self._departures if left.worker == told["name"] and not left.death)
        left = min(own, key=lambda left: abs(left.time - told["time"]), default=None)
        suspects = dict.fromkeys(told["tasks"])
        if left:
            suspects = left.suspects(told["tasks"]) if knows_tasks else left.likeliest()
        death = Death(told["time"], node.host, told["cause"], None, told["name"], bool(told["memory"]), pool=node.group)
        self._add(_Case(death, suspects))
        if left:
            left.death = self._judged(self._cases[-1], self._counts())

    def add_of_job(self, job: WorkerJob, outcome: Outcome) -> None:
        latest = {left.worker: left for left in self._departures if node_of(left.worker) in job.nodes}
        latest |= {str(worker.name): _Departure(worker) for worker in self._scheduler.workers_on(job.nodes)}
        when = min((left.time for left in latest.values()), default=time.time())
        reports = self._scheduler.agents.reports
        hosts = ",".join(reports[node].host for node in job.nodes if node in reports) or (
            job.row.nodes if job.row else ""
        )
        cause = outcome.reason.rstrip(".")
        death = Death(when, hosts, cause, is_of_memory="out of memory" in cause, pool=job.array.group)
        busy = [left for left in latest.values() if left.run_specs]
        self._add(_Case(replace(death, other_tasks=max(len(busy) - 1, 0)), busy[0].likeliest() if busy else {}))
        for left in latest.values():
            left.death = left.death or death

    def _add(self, case: _Case) -> None:
        self.count += 1
        self._cases.append(case)
        del self._cases[_MOST_DEATHS // 2 : -_MOST_DEATHS // 2]

    def _counts(self) -> Counter[str]:
        return Counter(key for case in self._cases for key in case.suspects)

    def _judged(self, case: _Case, counts: Counter[str]) -> Death:
        """Of a worker's threads, the task that was there at most deaths."""
        if not case.suspects:
            return case.death
        task = max(case.suspects, key=counts.__getitem__)
        as_likely = sum(counts[key] == counts[task] for key in case.suspects) - 1
        return replace(case.death, task=task, call=case.suspects[task], other_tasks=case.death.other_tasks + as_likely)

    def listed(self) -> list[Death]:
        """The first ones and the latest."""
        counts = self._counts()
        return [self._judged(case, counts) for case in self._cases]


def _explained(task: TaskState, worker: WorkerState, allowed_failures: int, words: str) -> Exception:
    # Defined here, it travels by value: the client may have no ibstack.
    def describe(self: Any) -> str:
        return words

    explained = type("KilledWorker", (KilledWorker,), {"__str__": describe, "__module__": KilledWorker.__module__})
    error: Exception = explained(task.key, worker.clean(), allowed_failures)
    return error
