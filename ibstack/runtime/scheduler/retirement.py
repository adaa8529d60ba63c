"""Sends workers away with their data moved first. It can take minutes, so it runs beside the fleet's other work."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from distributed.scheduler import WorkerState

from ibstack.runtime.scheduler.actions import RetireJob, RetireWorkers
from ibstack.runtime.scheduler.drain import Drain
from ibstack.runtime.scheduler.long_tasks import LongTasks
from ibstack.runtime.scheduler.retirement_rules import LAST_SECONDS, must_stay
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import WorkerJob

logger = logging.getLogger("ibstack.scheduler")
_STEP_SECONDS = 0.6


class Retirements:
    def __init__(self, scheduler: RunScheduler, long_tasks: LongTasks):
        self._long_tasks = long_tasks
        self._scheduler, self._agents = scheduler, scheduler.agents
        self.workers_on = scheduler.workers_on
        self._tasks: dict[asyncio.Task[None], WorkerJob] = {}
        self.stuck: set[WorkerJob] = set()
        """Jobs that stay for now, because no other worker can take their data."""
        self.failed: list[WorkerJob] = []
        """Jobs whose retirement has raised. Whoever ends them takes them out."""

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
            if action.is_expiring:
                self._long_tasks.cut_off(self.workers_on(job.nodes))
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
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        job = self._tasks.pop(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error(
                "Worker job %s could not retire in good order, and is cancelled.", job.slurm_id, exc_info=error
            )
            self.stuck.discard(job)
            self.failed.append(job)

    async def _hand_over(self, job: WorkerJob, leavers: Callable[[], list[WorkerState]], is_expiring: bool) -> None:
        drain = Drain(self._scheduler)

        def has_more() -> bool:
            # A job that was slow to start may reach its time to retire before its workers have joined.
            return bool(leavers()) or (is_expiring and not job.was_complete)

        while has_more() and not job.is_abandoned and (left := job.deadline - LAST_SECONDS - time.time()) > 0:
            workers = leavers()
            has_taker, holds_data = bool(self._scheduler.running.difference(workers)), any(w.has_what for w in workers)
            if must_stay(is_expiring=is_expiring, holds_data=holds_data, has_taker=has_taker):
                drain.call_off(workers)
                self.stuck.add(job)
            else:
                self.stuck.discard(job)
                await self._remove(drain.step(workers), expected=True)
            if has_more():
                await asyncio.sleep(min(_STEP_SECONDS, left))
        self.stuck.discard(job)

    async def _remove(self, workers: list[WorkerState], *, expected: bool) -> None:
        if workers:
            await self._scheduler.remove_together(workers, f"ibstack-{time.time()}", expected=expected)
