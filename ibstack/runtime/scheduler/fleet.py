"""The run's worker jobs, managed by the scheduler: replaced when lost, renewed, grown and shrunk."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from distributed.core import Status

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_json
from ibstack.core.run.directory import Ending, RunDirectory
from ibstack.core.slurm.commands import QueueRow
from ibstack.core.slurm.jobs import Array
from ibstack.core.units import format_duration, plural
from ibstack.runtime.job_script import JobScript
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.slurm_calls import SlurmCalls
from ibstack.runtime.scheduler.worker_jobs import EXPIRED, Outcome, WorkerJob, logged_state, outcome_of

logger = logging.getLogger("ibstack.scheduler")
# How long a job that has fallen silent may wait for Slurm to say why.
_SILENCE_SECONDS = 20
# How long the sound nodes of a broken job have to hand over their data.
_SALVAGE_SECONDS = 60
_STRAY_SECONDS = 4


class Fleet:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, shell: JobScript, scheduler_deadline: float):
        self.run, self.scheduler, self.hub = run, scheduler, scheduler.hub
        self.spec = run.record.spec
        self.slurm = SlurmCalls(run, shell)
        self.retirements = Retirements(scheduler)
        self.scheduler_deadline = scheduler_deadline
        self.jobs: list[WorkerJob] = []
        self.client_rows: list[QueueRow] = []
        self.notes: deque[str] = deque(maxlen=20)
        self.ready_at = 0.0
        self.ending: Ending | None = None
        self.has_given_up = False
        """A broken job went without a replacement."""
        self._adopted = False
        self._replaced = 0
        self._owed: dict[str, int] = {}
        self._retry_at = 0.0
        self._last_outcome: tuple[Outcome, str] | None = None
        self._read_exits: set[str] = set()
        self._strays: dict[str, float] = {}

    def note(self, text: str) -> None:
        text = text[0].upper() + text[1:]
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

    def _is_complete(self, job: WorkerJob) -> bool:
        return sum(len(self.hub.workers[node]) for node in job.nodes) >= self._workers_of(job)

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
        if not self.ready_at and enough and not self.ending and not self._last_outcome_ends_run():
            self.ready_at = time.time()

    def ends_at(self) -> float:
        # A node reports in before its job is next tended.
        deadlines = [job.deadline or self._reported_deadline(job) for job in self.jobs]
        if self.spec.renew or self.spec.adapt or not any(deadlines):
            return self.scheduler_deadline
        return min(max(deadlines), self.scheduler_deadline)

    def _reported_deadline(self, job: WorkerJob) -> float:
        starts = [self.hub.reports[node]["job_started"] for node in job.nodes if node in self.hub.reports]
        return float(min(starts) + self.spec.time) if starts else 0

    async def tend(self) -> None:
        self._read_exit_records()
        for job in self.jobs:
            self._observe(job, time.time())
        await self._poll()
        if self.scheduler.status != Status.running:
            return  # It has sent the workers away, which is not why the run ends.
        now = time.time()
        for job in list(self.jobs):
            await self._judge(job, now)
        await self._renew(now)
        self._retire_expiring(now)
        await self._submit_owed(now)
        if self._last_outcome and self._last_outcome_ends_run():
            outcome, log = self._last_outcome
            if outcome.kind in ("crashed", "lost"):
                self.end("failed", outcome.reason, outcome.hint, log)
            else:
                reason = "its worker jobs were cancelled" if outcome.kind == "cancelled" else outcome.reason
                self.end("stopped", reason, outcome.hint)

    def _last_outcome_ends_run(self) -> bool:
        if not self._last_outcome or self.jobs or any(self._owed.values()):
            return False
        return not self.spec.adapt or self._last_outcome[0].kind in ("crashed", "lost", "cancelled")

    def _read_exit_records(self) -> None:
        with suppress(OSError):
            new = {name for name in os.listdir(self.run.exits) if name[0].isdigit()} - self._read_exits
            for job in self.jobs if new else ():
                for node in job.nodes:
                    if f"{node}.json" in new and (record := read_json(self.run.exits / f"{node}.json")):
                        job.exits[node] = record
                        self._read_exits.add(f"{node}.json")

    def _observe(self, job: WorkerJob, now: float) -> None:
        job.deadline = job.deadline or self._reported_deadline(job)
        job.was_complete |= self._is_complete(job)
        # One node of several may end in good order, when its workers have retired.
        gone = any(n in self.hub.reports and n not in self.hub.nodes and n not in job.exits for n in job.nodes)
        if not gone and not job.was_signalled:
            job.silent_since = 0
        elif not job.silent_since:
            job.silent_since = now
            self.slurm.hurry()

    async def _poll(self) -> None:
        rows = await self.slurm.poll()
        if rows is None:
            return
        now, record = time.time(), self.run.record
        by_task = {(row.job_id, row.task or 0): row for row in rows if row.name == record.job_name("workers")}
        self.client_rows = [row for row in rows if row.name == record.job_name("clients")]
        for row in rows:
            if row.name == record.job_name("scheduler") and row.time_left is not None:
                self.scheduler_deadline = now + row.time_left
        for job in self.jobs:
            found = by_task.pop(job.key, None)
            job.row, job.forgotten = found or job.row, found is None
            if found and found.state == "RUNNING":
                job.running_since = job.running_since or now
                job.deadline = now + found.time_left if found.time_left is not None else float("inf")
        for job in self.retirements.jobs:
            by_task.pop(job.key, None)
        await self._cancel_strays([row.slurm_id for row in by_task.values() if row.holds_on], now)

    async def _cancel_strays(self, job_ids: list[str], now: float) -> None:
        """Jobs that should have ended, or whose sbatch or scancel was lost in an outage."""
        if set(job_ids) - self._strays.keys():
            self.slurm.hurry()
        self._strays = {job_id: self._strays.get(job_id, now) for job_id in job_ids}
        await self.slurm.cancel([job_id for job_id, since in self._strays.items() if now - since > _STRAY_SECONDS])

    async def _judge(self, job: WorkerJob, now: float) -> None:
        row = job.row
        if job.was_signalled:  # Only Slurm can tell a cancelled job from one that was pre-empted or timed out.
            explained = job.leaving or bool(logged_state(job, self.run))
        else:
            explained = job.failure is not None or len(job.exits) == len(job.nodes)
        silent = job.silent_since and now - job.silent_since > _SILENCE_SECONDS
        late = job.running_since and not job.was_complete and now - job.running_since > self.spec.startup_timeout
        if job.forgotten or (row and row.ended) or explained or silent:
            self._settle(job, outcome_of(job, self.run))
        elif row and row.hopeless:
            await self.slurm.cancel([job.slurm_id])
            reason = f"worker job {job.slurm_id} can never start: {row.why()}"
            self._settle(job, Outcome("crashed", reason, "change the request, and submit again."), replace=False)
        elif row and late and not job.leaving:
            limit = format_duration(self.spec.startup_timeout)
            reason = f"worker job {job.slurm_id} on {row.nodes} was not ready within {limit} (startup_timeout)"
            self._settle(job, Outcome("crashed", reason))

    def _settle(self, job: WorkerJob, outcome: Outcome, *, replace: bool = True) -> None:
        self.jobs.remove(job)
        if not job.leaving and not job.successors:
            self._make_up_for(job, outcome, replace)
        over = job.forgotten or job.was_signalled or (job.row and not job.row.holds_on)
        job.deadline = min(job.deadline, time.time() + _SALVAGE_SECONDS)
        self.retirements.retire_job(job, dead=[node for node in job.nodes if over or node not in self.hub.nodes])
        self.slurm.hurry()

    def _make_up_for(self, job: WorkerJob, outcome: Outcome, replace: bool) -> None:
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
                self.has_given_up = True
                sequel = "not replacing it" + (" (max_replacements)" if replace else "")
            self.note(f"{outcome.reason.rstrip('.')}; {sequel}.")
        elif outcome.kind == "cancelled":
            self.note("Worker jobs were cancelled with scancel, and are not replaced.")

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
                logger.info("Renewing %s", plural(workers, "worker"))
                for job in due:
                    job.successors = successors

    def _retire_expiring(self, now: float) -> None:
        margin = self.spec.retire_margin
        for place, job in enumerate(self.jobs):
            # In turn, so that data has somewhere to go and does not all move at once.
            turn = margin * (1.5 - (place + 1) / len(self.jobs) / 2)
            relieved = job.successors and all(new.leaving or self._is_complete(new) for new in job.successors)
            if job.deadline and not job.leaving and (relieved or now > job.deadline - turn):
                if not job.successors and self.spec.renew and job.deadline < self.scheduler_deadline:
                    self._owe(job)
                self._last_outcome = EXPIRED, ""
                self._retire(job, work_on=True)

    def _retire(self, job: WorkerJob, *, work_on: bool = False) -> None:
        logger.info("Retiring worker job %s", job.slurm_id)
        job.leaving = True
        self.retirements.retire_job(job, work_on=work_on)

    async def scale(self, workers: int, *, exactly: bool) -> None:
        """With `exactly`, busy jobs retire too, and single workers where whole jobs do not add up to the difference."""
        group = self.run.record.groups[0].name
        self._last_outcome = None
        if workers < self.size():
            self._owed[group] = 0
        if workers > self.size():
            logger.info("Growing to %s", plural(workers, "worker"))
            self.adopt(await self.slurm.submit(group, workers - self.size()))
            return
        staying = sorted(self._staying(group), key=self._cost_of_leaving)
        surplus, chosen = self.size() - workers, []
        for job in staying:
            if self._workers_of(job) <= surplus and (exactly or not self._cost_of_leaving(job)[1]):
                surplus -= self._workers_of(job)
                chosen.append(job)
        if exactly and surplus:
            job = next(job for job in staying if job not in chosen)
            if self._is_complete(job):
                self.retirements.retire_some(job, surplus)
            else:
                self._owed[group] = self._workers_of(job) - surplus
                chosen.append(job)
        await self._give_up(chosen)

    def _cost_of_leaving(self, job: WorkerJob) -> tuple[bool, int, int]:
        """Queued jobs go first, then idle ones, then those with the least data."""
        workers = self.retirements.workers_on(job.nodes)
        return bool(workers), sum(len(w.processing) for w in workers), sum(w.nbytes for w in workers)

    async def _give_up(self, jobs: list[WorkerJob]) -> None:
        unstarted = [job for job in jobs if not job.deadline or not self.retirements.workers_on(job.nodes)]
        for job in jobs:
            if job in unstarted:
                job.leaving = True
                self.jobs.remove(job)
            else:
                self._retire(job)
        await self.slurm.cancel([job.slurm_id for job in unstarted])
