"""Dask's scheduler, made to admit and close thousands of workers cheaply."""

import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler, versions
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ibstack.runtime.dask_internals.patches import add_worker_with_one_comparison, remove_worker_with_few_told
from ibstack.runtime.dask_internals.replication import replicate


class ScalableScheduler(Scheduler):
    add_worker = add_worker_with_one_comparison()
    _remove_worker = remove_worker_with_few_told()
    closing_reason = ""
    _first_versions: Mapping[str, Any] | None = None

    def __init__(self, **options: Any):
        self._staying: dict[str, tuple[str, ...]] = {}
        """By the address of a worker that leaves with many others."""
        super().__init__(**options)

    def compare_versions(self, theirs: Any) -> dict[str, str]:
        """The run's workers share an image, so the first one's packages stand for them all."""
        if self._first_versions and theirs.get("packages") == self._first_versions.get("packages"):
            return {"warning": "", "error": ""}
        self._first_versions = self._first_versions or theirs
        known: Any = {"first": self._first_versions}
        return dict(versions.error_message(versions.get_versions(), known, theirs, source_name="Worker"))

    async def close(self, timeout: float | None = None, reason: str = "client") -> None:
        self.closing_reason = self.closing_reason or reason
        await super().close(timeout, reason)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        if self.status == Status.closing:
            return "OK"  # Telling every other worker of each departure is quadratic, and now of no use.
        return await self._remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    def workers_to_tell(self, address: str) -> Iterable[str]:
        return (other for other in self._staying.get(address, self.workers) if other in self.workers)

    async def remove_together(self, workers: Collection[WorkerState], stimulus_id: str, **options: Any) -> None:
        """They get none of each other's tasks, and hear nothing of each other."""
        leaving = {worker.address for worker in workers}
        self._staying |= dict.fromkeys(leaving, tuple(address for address in self.workers if address not in leaving))
        for address in leaving:
            self.handle_worker_status_change(Status.closing, address, stimulus_id)
        for address in leaving:
            await self.remove_worker(address, stimulus_id=stimulus_id, **options)
            self._staying.pop(address, None)
        for pair in [pair for pair in self.bandwidth_workers if leaving.issuperset(pair)] if leaving else ():
            del self.bandwidth_workers[pair]

    def set_worker_status(self, worker: WorkerState, status: Status, stimulus_id: str) -> None:
        self.worker_send(
            worker.address, {"op": "worker-status-change", "status": status.name, "stimulus_id": stimulus_id}
        )
        self.handle_worker_status_change(status, worker, stimulus_id)

    def move_task(self, task: TaskState, stimulus_id: str) -> None:
        self._reschedule(task.key, stimulus_id=stimulus_id)

    def fail_task(self, task: TaskState, error: Exception, stimulus_id: str) -> None:
        """One that a worker is processing."""
        if worker := task.processing_on:
            blame: Any = {"exception": pickle.dumps(error), "cause": task.key, "worker": worker.address}
            self.transitions(self.transition(task.key, "erred", stimulus_id, **blame), stimulus_id)

    async def replicate(self, keys: list[Key], *arguments: Any, **options: Any) -> Any:
        async with self._replica_lock(("replicate", object())):
            return await replicate(self, keys, *arguments, **options)

    async def scatter(self, data: Any, workers: Any = None, *arguments: Any, **options: Any) -> Any:
        """Again, if a worker left meanwhile."""
        while True:
            departures = self._workers_removed_total
            try:
                return await super().scatter(data, workers, *arguments, **options)
            except (KeyError, OSError):
                if departures == self._workers_removed_total:
                    raise
