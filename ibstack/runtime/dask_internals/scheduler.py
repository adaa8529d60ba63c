"""Dask's scheduler, made to admit and close thousands of workers cheaply."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import Any

import cloudpickle
from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ibstack.runtime.dask_internals.replication import replicate
from ibstack.runtime.dask_internals.worker_table import WorkerTable


class ScalableScheduler(Scheduler):
    workers: WorkerTable
    closing_reason = ""

    def __init__(self, **options: Any):
        super().__init__(**options)
        self.workers = WorkerTable()

    async def handle_worker(self, comm: Any, worker: str) -> None:
        # For its own tests, Dask keeps the last 1,000 messages to each worker, and with them the tasks' arguments.
        self.stream_comms[worker].recent_message_log = deque(maxlen=0)
        await super().handle_worker(comm, worker)

    async def close(self, timeout: float | None = None, reason: str = "client") -> None:
        self.closing_reason = self.closing_reason or reason
        await super().close(timeout, reason)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        if self.status == Status.closing:
            return "OK"  # Telling every other worker of each departure is quadratic, and now of no use.
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    async def check_worker_ttl(self) -> None:
        """After the loop was kept busy, every worker looks silent until its waiting heartbeat has been read."""
        if self.worker_ttl and any(time.time() - w.last_seen > self.worker_ttl for w in self.workers.values()):
            await asyncio.sleep(min(self.worker_ttl, 10))
        await super().check_worker_ttl()

    async def remove_together(self, workers: Collection[WorkerState], stimulus_id: str, **options: Any) -> None:
        """They get none of each other's tasks, and hear nothing of each other."""
        leaving = {worker.address for worker in workers}
        if not leaving:
            return
        self.workers.mark_as_leaving(leaving)
        for address in leaving:
            self.handle_worker_status_change(Status.closing, address, stimulus_id)
        for address in leaving:
            await self.remove_worker(address, stimulus_id=stimulus_id, **options)
        for pair in [pair for pair in self.bandwidth_workers if not leaving.isdisjoint(pair)]:
            del self.bandwidth_workers[pair]

    def set_worker_status(self, worker: WorkerState, status: Status, stimulus_id: str) -> None:
        self.worker_send(
            worker.address, {"op": "worker-status-change", "status": status.name, "stimulus_id": stimulus_id}
        )
        self.handle_worker_status_change(status, worker, stimulus_id)

    def warn_clients(self, text: str) -> None:
        self.log_event("warn", {"message": pickle.dumps(text), "category": pickle.dumps(UserWarning)})

    def has_published_data(self) -> bool:
        """Datasets, and futures that a Variable or a Queue keeps for a later client."""
        keepers = (client for name, client in self.clients.items() if name.startswith(("variable-", "queue-")))
        return bool(self.extensions["publish"].datasets) or any(client.wants_what for client in keepers)

    def spread_constrained_tasks(self) -> None:
        """Dask gives all tasks that need a resource to the first worker that has it, and steals only for want of threads."""
        crowded = [w for w in self.running if any(w.used_resources[name] > w.resources[name] for name in w.resources)]
        stealing = self.extensions.get("stealing")
        if not crowded or not stealing or stealing.in_flight:
            return
        free = [worker for worker in self.running if worker.resources and not worker.processing]
        for victim in crowded:
            waiting = (
                task for task in victim.processing if task.resource_restrictions and task not in victim.executing
            )
            for task in list(islice(waiting, min(len(free), len(victim.processing) - 1))):
                able = self.valid_workers(task)
                if thief := next((worker for worker in free if able is None or worker in able), None):
                    free.remove(thief)
                    stealing.move_task_request(task, victim, thief)

    def move_task(self, task: TaskState, stimulus_id: str) -> None:
        self._reschedule(task.key, stimulus_id=stimulus_id)

    def fail_task(self, task: TaskState, error: Exception, stimulus_id: str) -> None:
        """Does nothing unless a worker is processing the task, or it waits for one."""
        if task.state in ("processing", "no-worker", "queued"):
            text = f"{type(error).__name__}: {error}"
            blame: Any = {"exception": cloudpickle.dumps(error), "exception_text": text, "cause": task.key}
            if task.processing_on:
                blame["worker"] = task.processing_on.address
            self.transitions(self.transition(task.key, "erred", stimulus_id, **blame), stimulus_id)

    async def replicate(self, keys: list[Key], *arguments: Any, **options: Any) -> Any:
        async with self._replica_lock(("replicate", object())):
            return await replicate(self, keys, *arguments, **options)

    async def scatter(self, data: Any, workers: Any = None, *arguments: Any, **options: Any) -> Any:
        """Tries again if it failed while a worker left."""
        while True:
            departures = self._workers_removed_total
            try:
                return await super().scatter(data, workers, *arguments, **options)
            except (KeyError, OSError):
                if departures == self._workers_removed_total:
                    raise
