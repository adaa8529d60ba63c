"""Empties workers: they take no new task, finish those that they run, and have their data copied to others."""

import time
from collections.abc import Collection, Iterator
from typing import Any

from distributed.active_memory_manager import ActiveMemoryManagerExtension, ActiveMemoryManagerPolicy, Suggestion
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ibstack.runtime.scheduler.server import RunScheduler

_STIMULUS = "ibstack-drain"
# For messages that were on their way when a worker was told.
_SETTLING_SECONDS = 0.5
_COPY_SECONDS = 2


class _CopyAway(ActiveMemoryManagerPolicy):
    """It drops nothing, and so need not wait for Dask's lock on replicas, as retire_workers does."""

    def __init__(self, tasks: Collection[TaskState]):
        self._tasks = tasks

    def run(self) -> Any:
        for task in self._tasks:
            yield Suggestion("replicate", task)


class Drain:
    def __init__(self, scheduler: RunScheduler):
        self._scheduler = scheduler
        self._since: dict[WorkerState, float] = {}
        self._copied_at = 0.0

    def step(self, workers: Collection[WorkerState]) -> list[WorkerState]:
        """Returns those that can go."""
        now, empty, to_copy = time.time(), [], set[TaskState]()
        for worker in workers:
            if worker.status in (Status.running, Status.paused):
                self._scheduler.set_worker_status(worker, Status.closing_gracefully, _STIMULUS)
        for worker in workers:
            settled = self._since.setdefault(worker, now) + _SETTLING_SECONDS
            if worker.last_seen > settled:  # Only a heartbeat tells which of its tasks have begun.
                for task in worker.processing.difference(worker.executing):
                    self._scheduler.move_task(task, _STIMULUS)
            unique = list(self._unique_data(worker))
            to_copy.update(task for task in unique if not task.actor)
            if now > settled and not unique and not worker.processing:
                empty.append(worker)
        if to_copy and now - self._copied_at >= _COPY_SECONDS:
            self._copied_at = now
            ActiveMemoryManagerExtension(self._scheduler, {_CopyAway(to_copy)}, register=False, start=False).run_once()
        return empty

    def call_off(self, workers: Collection[WorkerState]) -> None:
        for worker in workers:
            if self._since.pop(worker, None) and worker.status == Status.closing_gracefully:
                self._scheduler.set_worker_status(worker, Status.running, _STIMULUS)

    @staticmethod
    def _unique_data(worker: WorkerState) -> Iterator[TaskState]:
        staying = (Status.running, Status.paused)
        return (task for task in worker.has_what if not any(other.status in staying for other in task.who_has or ()))
