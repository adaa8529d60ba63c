"""The run's worker jobs, managed by the scheduler: replaced when lost, renewed, grown and shrunk."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_json
from ibstack.core.jobs import Array
from ibstack.core.rundir import Ending, RunDirectory
from ibstack.core.slurm import QueueRow
from ibstack.core.units import format_duration, plural
from ibstack.runtime.dask_scheduler import RunScheduler
from ibstack.runtime.job_shell import JobShell
from ibstack.runtime.slurm_calls import SlurmCalls
from ibstack.runtime.worker_jobs import Outcome, WorkerJob, outcome_of

logger = logging.getLogger("ibstack.scheduler")
# How long a job that has fallen silent may wait for Slurm to say why.
_SILENCE_SECONDS = 20
_LAST_SECONDS = 4


class Fleet:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, shell: JobShell, scheduler_deadline: float):
        self.run, self.scheduler, self.hub = run, scheduler, scheduler.hub
        self.spec = run.record.spec
        self.slurm = SlurmCalls(run, shell)
        self.scheduler_deadline = scheduler_deadline
        self.jobs: list[WorkerJob] = []
        self.client_rows: list[QueueRow] = []
        self.notes: deque[str] = deque(maxlen=20)
        self.ready_at = 0.0
        self.ending: Ending | None = None
        self._adopted = False
        self._replaced = 0
        self._owed: dict[str, int] = {}
        self._retry_at = 0.0
        self._last_outcome: tuple[Outcome, str] | None = None
        self._read_exits: set[str] = set()
        self._retirements: set[asyncio.Task[None]] = set()

    def note(self, text: str) -> None:
        if text not in self.notes:
            logger.warning("%s", text)
            self.notes.append(text)

    def end(self, state: str, reason: str, hint: str = "", log: str = "") -> None:
        self.ending = self.ending or self.run.end(state, reason, hint, log)

    def adopt(self, arrays: Iterable[Array]) -> list[WorkerJob]:
        new = [WorkerJob(array, task) for array in arrays for task in range(array.tasks)]
        self.jobs += new
        self.slurm.know(job.array for job in new)
        self._adopted = True
        return new

    def _workers_of(self, job: WorkerJob) -> int:
        return job.array.workers_of(job.task) - sum(len(self.hub.retired[node]) for node in job.nodes)

    def _addresses(self, job: WorkerJob) -> list[str]:
        return [address for node in job.nodes for address in self.hub.workers[node]]

    def _staying(self, group: str) -> list[WorkerJob]:
        return [job for job in self.jobs if job.array.group == group and not job.leaving and not job.successors]

    def size(self, group: str = "") -> int:
        """The workers that a group is meant to have. Scaling concerns the first group."""
        group = group or self.run.record.groups[0].name
        if not self._adopted:
            return self.run.record.group(group).workers
        return sum(map(self._workers_of, self._staying(group))) + self._owed.get(group, 0)

    def expected(self) -> int:
        return sum(self.size(group.name) for group in self.run.record.groups)

    def check_ready(self) -> None:
        expected = self.expected()
        enough = len(self.scheduler.workers) >= min(self.spec.min_workers or expected, expected)
        if not self.ready_at and enough and not self._last_outcome_ends_run():
            self.ready_at = time.time()

    def ends_at(self) -> float:
        deadlines = [job.deadline for job in self.jobs]
        if self.spec.renew or self.spec.adapt or not deadlines or 0 in deadlines:
            return self.scheduler_deadline
        return min(max(deadlines), self.scheduler_deadline)

    async def tend(self) -> None:
        now = time.time()
        self._read_exit_records()
        for job in self.jobs:
            self._observe(job, now)
        await self._poll()
        for job in list(self.jobs):
            await self._judge(job, now)
        await self._renew(now)
        self._retire_expiring(now)
        await self._submit_owed(now)
        if self._last_outcome and self._last_outcome_ends_run():
            outcome, log = self._last_outcome
            failed = outcome.kind in ("crashed", "lost")
            self.end("failed" if failed else "stopped", outcome.reason, outcome.hint, log if failed else "")

    def _last_outcome_ends_run(self) -> bool:
        if not self._last_outcome or self.jobs or any(self._owed.values()):
            return False
        return not self.spec.adapt or self._last_outcome[0].kind in ("crashed", "lost", "cancelled")

    def _read_exit_records(self) -> None:
        with suppress(OSError):
            new = {name for name in os.listdir(self.run.exits) if name[0].isdigit()} - self._read_exits
            for job in self.jobs if new else ():
                for name in new.intersection(f"{node}.json" for node in job.nodes):
                    job.exits.append(read_json(self.run.exits / name))
                    self._read_exits.add(name)

    def _observe(self, job: WorkerJob, now: float) -> None:
        reports = [self.hub.reports[node] for node in job.nodes if node in self.hub.reports]
        if reports and not job.deadline:
            job.deadline = min(report["job_started"] for report in reports) + self.spec.time
        gone = any(node in self.hub.reports and node not in self.hub.nodes for node in job.nodes)
        if (gone or job.exits) and not job.silent_since:
            job.silent_since = now
            self.slurm.hurry()

    async def _poll(self) -> None:
        rows = await self.slurm.poll()
        if rows is None:
            return
        now, record = time.time(), self.run.record
        by_task = {(row.job_id, row.task or 0): row for row in rows}
        self.client_rows = [row for row in rows if row.name == record.job_name("clients")]
        for row in rows:
            if row.name == record.job_name("scheduler") and row.time_left is not None:
                self.scheduler_deadline = now + row.time_left
        for job in self.jobs:
            found = by_task.get((job.array.job_id, job.task))
            job.row, job.forgotten = found or job.row, found is None
            if found and found.state == "RUNNING":
                job.running_since = job.running_since or now
                job.deadline = now + found.time_left if found.time_left is not None else float("inf")

    async def _judge(self, job: WorkerJob, now: float) -> None:
        row = job.row
        # Only Slurm can tell a cancelled job from one that was pre-empted or timed out.
        self_explained = any(record.get("status") for record in job.exits) or (job.leaving and job.exits)
        has_joined = all(node in self.hub.reports for node in job.nodes)
        if job.forgotten or (row and row.ended) or self_explained:
            self._settle(job, outcome_of(job, self.run))
        elif row and row.hopeless:
            await self.slurm.cancel([job.slurm_id])
            self._settle(
                job,
                Outcome("crashed", f"worker job {job.slurm_id} can never start: {row.why()}"),
                replace=False,
            )
        elif job.silent_since and now - job.silent_since > _SILENCE_SECONDS:
            await self.slurm.cancel([job.slurm_id])
            self._settle(job, outcome_of(job, self.run))
        elif row and job.running_since and not has_joined and now - job.running_since > self.spec.startup_timeout:
            await self.slurm.cancel([job.slurm_id])
            late = f"did not report within {format_duration(self.spec.startup_timeout)} (startup_timeout)"
            self._settle(job, Outcome("crashed", f"worker job {job.slurm_id} on {row.nodes} {late}"))

    def _settle(self, job: WorkerJob, outcome: Outcome, *, replace: bool = True) -> None:
        self.jobs.remove(job)
        if job.leaving or job.successors:
            return
        self._last_outcome = outcome, job.log_name
        if outcome.kind == "crashed" and not self.ready_at and not self._can_do_without():
            self.end("failed", outcome.reason, outcome.hint, job.log_name)
        elif outcome.kind == "expired" and self.spec.renew:
            self._owe(job)
        elif outcome.kind in ("crashed", "lost"):
            if replace and self._replaced < self.spec.max_replacements:
                self._replaced += 1
                self._owe(job)
                sequel = f"replacing it ({self._replaced} of {self.spec.max_replacements})"
            else:
                sequel = "not replacing it" + (" (max_replacements)" if replace else "")
            self.note(f"{outcome.reason.rstrip('.')}; {sequel}.")

    def _can_do_without(self) -> bool:
        return self.spec.min_workers is not None and self.expected() >= self.spec.min_workers

    def _owe(self, job: WorkerJob) -> None:
        self._owed[job.array.group] = self._owed.get(job.array.group, 0) + self._workers_of(job)

    async def _submit_owed(self, now: float) -> None:
        for group, workers in list(self._owed.items()):
            if workers and now >= self._retry_at and not self.ending:
                try:
                    self.adopt(await self.slurm.submit(group, workers))
                except IbstackError as error:
                    self.note(f"Could not replace {plural(workers, 'worker')}: {error.message}")
                    if self.slurm.is_down:
                        self._retry_at = time.time() + 10
                        continue
                self._owed[group] = 0

    async def _renew(self, now: float) -> None:
        if not self.spec.renew or now < self._retry_at:
            return
        lead = self.spec.retire_margin + min(self.spec.time / 4, 900)
        for group in self.run.record.groups:
            staying = self._staying(group.name)
            due = [job for job in staying if 0 < job.deadline < min(now + lead, self.scheduler_deadline)]
            if workers := sum(map(self._workers_of, due)):
                try:
                    successors = self.adopt(await self.slurm.submit(group.name, workers))
                except IbstackError as error:
                    self.note(f"Could not renew {plural(workers, 'worker')}: {error.message}")
                    self._retry_at = time.time() + 10
                    return
                for job in due:
                    job.successors = successors

    def _retire_expiring(self, now: float) -> None:
        margin = self.spec.retire_margin
        for place, job in enumerate(self.jobs):
            # In turn, so that data has somewhere to go and does not all move at once.
            turn = margin * (1.5 - (place + 1) / len(self.jobs) / 2)
            relieved = job.successors and all(len(self._addresses(s)) >= self._workers_of(s) for s in job.successors)
            if job.deadline and not job.leaving and (relieved or now > job.deadline - turn):
                if not job.successors and self.spec.renew and job.deadline < self.scheduler_deadline:
                    self._owe(job)
                self._last_outcome = (
                    Outcome("expired", "the worker jobs reached their time limit", "raise time, or set renew."),
                    "",
                )
                self._retire(job)

    def _retire(self, job: WorkerJob) -> None:
        job.leaving = True
        task = asyncio.create_task(self._hand_over(job))
        self._retirements.add(task)
        task.add_done_callback(self._retirements.discard)

    async def _hand_over(self, job: WorkerJob) -> None:
        """A worker whose data has no taker works on, and tries again, until its job's last seconds."""
        while (addresses := self._addresses(job)) and time.time() < job.deadline - _LAST_SECONDS:
            await self.scheduler.retire_workers(addresses, close_workers=True)
            if self._addresses(job):
                self.note("Some workers stay for now: no other worker can take their data.")
                await asyncio.sleep(2)
        await self.hub.dismiss(job.nodes)
        if not all(node in self.hub.reports for node in job.nodes):
            await self.slurm.cancel([job.slurm_id])

    async def scale(self, workers: int, *, exactly: bool) -> None:
        """With `exactly`, single workers retire where whole jobs do not add up to the difference."""
        group = self.run.record.groups[0].name
        self._last_outcome = None
        if workers < self.size():
            self._owed[group] = 0
        if workers > self.size():
            logger.info("Growing to %s", plural(workers, "worker"))
            self.adopt(await self.slurm.submit(group, workers - self.size()))
            return
        logger.info("Shrinking to %s", plural(workers, "worker"))
        states = self.scheduler.workers
        staying = self._staying(group)
        # Queued jobs go first, then those with the least data.
        staying.sort(key=lambda job: (bool(self._addresses(job)), sum(states[a].nbytes for a in self._addresses(job))))
        surplus, queued = self.size() - workers, []
        for job in staying:
            if self._workers_of(job) <= surplus:
                surplus -= self._workers_of(job)
                if self._addresses(job):
                    self._retire(job)
                else:
                    job.leaving = True
                    queued.append(job.slurm_id)
        await self.slurm.cancel(queued)
        if exactly and surplus:
            await self._trim(next(job for job in staying if not job.leaving), surplus)

    async def _trim(self, job: WorkerJob, surplus: int) -> None:
        if self._addresses(job):
            await self.scheduler.retire_workers(self._addresses(job)[:surplus], close_workers=True)
        else:
            smaller = self._workers_of(job) - surplus
            job.leaving = True
            await self.slurm.cancel([job.slurm_id])
            self.adopt(await self.slurm.submit(job.array.group, smaller))
