"""Sends workers away with their data moved first. It can take minutes, so it runs beside the fleet's other work."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any

from distributed.scheduler import WorkerState

from ibstack.runtime.scheduler.actions import RetireJob, RetireWorkers
from ibstack.runtime.scheduler.hand_over import LAST_SECONDS, HandOver, Leavers
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import WorkerJob

logger = logging.getLogger("ibstack.scheduler")


class Retirements:
    def __init__(self, scheduler: RunScheduler):
        self._scheduler, self._agents = scheduler, scheduler.agents
        self.workers_on = scheduler.workers_on
        self._tasks: dict[asyncio.Task[None], WorkerJob] = {}
        self.stuck: set[WorkerJob] = set()
        """Jobs that stay for now, because no other worker can take their data."""

    @property
    def jobs(self) -> Collection[WorkerJob]:
        return self._tasks.values()

    def retire_job(self, action: RetireJob) -> None:
        job, dead = action.job, action.dead
        logger.info("Retiring worker job %s", job.slurm_id)

        async def retire() -> None:
            await self._remove(self.workers_on(dead), expected=False)
            self._agents.drop(dead)
            await self._hand_over(job, lambda: self.workers_on(job.nodes), action.is_expiring)
            await self._agents.dismiss(job.nodes)
            # Removed on purpose, so that their tasks are not blamed for the death.
            await self._remove(self.workers_on(job.nodes), expected=True)

        self._start(job, retire())

    def retire_workers(self, action: RetireWorkers) -> None:
        job, count = action.job, action.count
        candidates = [(n, w) for n in job.nodes for w in self.workers_on([n]) if w.name not in self._agents.retired[n]]
        chosen = sorted(candidates, key=lambda pair: (len(pair[1].processing), pair[1].nbytes))[:count]
        for node, worker in chosen:
            self._agents.retired[node].add(str(worker.name))
        names = {worker.name for _, worker in chosen}
        self._start(
            job, self._hand_over(job, lambda: [w for w in self.workers_on(job.nodes) if w.name in names], False)
        )

    def _start(self, job: WorkerJob, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = job
        task.add_done_callback(self._tasks.pop)

    async def _hand_over(self, job: WorkerJob, leavers: Callable[[], list[WorkerState]], is_expiring: bool) -> None:
        policy = HandOver(is_expiring)
        while (workers := leavers()) and (left := job.deadline - LAST_SECONDS - time.time()) > 0:
            takers = self._scheduler.running.difference(workers)
            seen = Leavers(any(w.has_what for w in workers), any(w.processing for w in workers), bool(takers))
            if policy.should_try(seen, time.time()):
                self.stuck.discard(job)
                await self._try_to_retire(workers, left)
                policy.has_tried(time.time())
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
