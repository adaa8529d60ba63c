"""Sends workers away with their data moved first. It can take minutes, so it runs beside the fleet's other work."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any

from distributed.scheduler import WorkerState

from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import WorkerJob

_LAST_SECONDS = 4
_SLOWEST_RETRY = 15


class Retirements:
    def __init__(self, scheduler: RunScheduler):
        self._scheduler, self._hub = scheduler, scheduler.hub
        self._tasks: dict[asyncio.Task[None], WorkerJob] = {}
        self.stuck: set[WorkerJob] = set()
        """Jobs that stay for now, because no other worker can take their data."""

    @property
    def jobs(self) -> Collection[WorkerJob]:
        return self._tasks.values()

    def workers_on(self, nodes: Collection[str]) -> list[WorkerState]:
        known = self._scheduler.workers
        return [known[address] for node in nodes for address in self._hub.workers[node] if address in known]

    def retire_job(self, job: WorkerJob, *, dead: Collection[str] = (), work_on: bool = False) -> None:
        """`dead` nodes hand over nothing. With `work_on`, tasks too keep a worker that has nobody to relieve it."""

        async def retire() -> None:
            await self._remove(self.workers_on(dead), expected=False)
            self._hub.drop(dead)
            await self._hand_over(job, lambda: self.workers_on(job.nodes), work_on)
            await self._hub.dismiss(job.nodes)
            # Removed on purpose, so that their tasks are not blamed for the death.
            await self._remove(self.workers_on(job.nodes), expected=True)

        self._start(job, retire())

    def retire_some(self, job: WorkerJob, count: int) -> None:
        """The job goes on with the rest of its workers."""
        candidates = [(n, w) for n in job.nodes for w in self.workers_on([n]) if w.name not in self._hub.retired[n]]
        chosen = sorted(candidates, key=lambda pair: (len(pair[1].processing), pair[1].nbytes))[:count]
        for node, worker in chosen:
            self._hub.retired[node].add(str(worker.name))
        names = {worker.name for _, worker in chosen}
        self._start(
            job, self._hand_over(job, lambda: [w for w in self.workers_on(job.nodes) if w.name in names], False)
        )

    def _start(self, job: WorkerJob, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = job
        task.add_done_callback(self._tasks.pop)

    async def _hand_over(self, job: WorkerJob, leavers: Callable[[], list[WorkerState]], work_on: bool) -> None:
        """A worker whose data has no taker works on, and tries again, until its job's last seconds."""
        pause, retry_at = 1, 0.0
        while (workers := leavers()) and (left := job.deadline - _LAST_SECONDS - time.time()) > 0:
            needs_taker = any(worker.has_what or (work_on and worker.processing) for worker in workers)
            if not needs_taker or (time.time() >= retry_at and self._scheduler.running.difference(workers)):
                self.stuck.discard(job)
                await self._try_to_retire(workers, left)
                pause = min(2 * pause, _SLOWEST_RETRY)
                retry_at = time.time() + pause
            if leavers():
                self.stuck.add(job)
                await asyncio.sleep(1)
        self.stuck.discard(job)

    async def _try_to_retire(self, workers: list[WorkerState], seconds: float) -> None:
        retiring = self._scheduler.retire_workers([worker.address for worker in workers], close_workers=True)
        # Dask raises KeyError if one of them dies meanwhile.
        with suppress(asyncio.TimeoutError, KeyError):
            await asyncio.wait_for(retiring, min(seconds, 86400))

    async def _remove(self, workers: list[WorkerState], *, expected: bool) -> None:
        for worker in workers:
            await self._scheduler.remove_worker(worker.address, stimulus_id=f"ibstack-{time.time()}", expected=expected)
