"""Decides about the run's worker jobs: replaces, renews, grows and shrinks. Observations in, actions out, and no I/O."""

import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ibstack.core.backends.backend import Backend
from ibstack.core.errors import IbstackError, InputError, SlurmDown
from ibstack.core.planning.resources import plan_growth
from ibstack.core.run.files import Ending, RunRecord
from ibstack.core.slurm.commands import QueueRow, mark_lasting
from ibstack.core.slurm.jobs import Array
from ibstack.core.slurm.site import Site
from ibstack.core.units import format_duration, plural
from ibstack.runtime.scheduler.actions import Action, Cancel, PollSoon, Purpose, RetireJob, RetireWorkers, Submit
from ibstack.runtime.scheduler.hand_over import Outlook
from ibstack.runtime.scheduler.worker_jobs import EXPIRED, Observation, Outcome, WorkerJob, jobs_of, outcome_of

# How long a job that has fallen silent may wait for Slurm to say why.
_SILENCE_SECONDS = 20
# How long the sound nodes of a broken job have to hand over their data.
_SALVAGE_SECONDS = 60
_STRAY_SECONDS = 4
_RETRY_SECONDS = 10
_SLOWEST_RETRY = 60
_AT_JOB_LIMIT = re.compile(r"Submit\w*Limit|job submit limit")


class Fleet:
    def __init__(self, record: RunRecord, backend: Backend, site: Site | None, started: float):
        self.record, self.spec, self.backend, self.site = record, record.spec, backend, site
        self.scheduler_deadline = started + record.scheduler_time
        self.jobs: list[WorkerJob] = []
        self.client_rows: list[QueueRow] = []
        self.notes: deque[str] = deque(maxlen=20)
        self.ready_at = 0.0
        self.ending: Ending | None = None
        self.adapts = bool(self.spec.adapt)
        self.has_given_up = False
        """A broken job went without a replacement."""
        self._missing = Counter({group.name: group.workers for group in record.groups})
        """Workers that no job stands for yet, by group."""
        self._replaced = self._next_array = 0
        self._retry_at = self._refused_since = 0.0
        self._must_make_room = False
        """A renewal was refused, perhaps for the number of the run's jobs."""
        self._reasons_seen: dict[str, float] = {}
        self._has_had_workers = False
        self._last_loss: tuple[Outcome, str] | None = None
        self._strays: dict[str, float] = {}
        self.on_loss: Callable[[WorkerJob, Outcome], None] = lambda *_: None

    def note(self, text: str) -> None:
        if (text := text[0].upper() + text[1:]) not in self.notes:
            self.notes.append(text)

    def begin(self, arrays: Sequence[Array]) -> None:
        """With those that `submit` has queued."""
        self.jobs, self._next_array = jobs_of(arrays), len(arrays)
        self._missing.clear()

    def _staying(self, group: str) -> list[WorkerJob]:
        return [job for job in self.jobs if job.array.group == group and not job.leaving and not job.successors]

    def size(self, group: str = "") -> int:
        """The workers that a group is meant to have. Scaling concerns the first group."""
        group = group or self.record.groups[0].name
        return sum(job.workers for job in self._staying(group)) + self._missing[group]

    def expected(self) -> int:
        return sum(self.size(group.name) for group in self.record.groups)

    def ends_at(self) -> float:
        last = max((job.deadline for job in self.jobs), default=0)
        return (
            self.scheduler_deadline
            if self.spec.renew or self.adapts or self.spec.starts_empty or not last
            else min(last, self.scheduler_deadline)
        )

    def outlook(self, now: float) -> Outlook:
        staying = [job for job in self.jobs if job.deadline and not job.leaving]
        left = max((job.deadline - now for job in staying), default=0)
        renews = self.spec.renew and now + left < self.scheduler_deadline
        return Outlook(self.spec.time, left, renews or self.adapts)

    def see(self, seen: Observation) -> None:
        """Takes in what is known of the nodes."""
        for job in self.jobs:
            job.see(seen.nodes, self.spec.time)
        self._has_had_workers |= bool(seen.workers)
        expected = self.expected()
        enough = seen.workers >= min(self.spec.min_workers or expected, expected)
        if not self.ready_at and enough and not self.ending and not self._ending_by_loss():
            self.ready_at = seen.now

    def decide(self, seen: Observation, rows: Sequence[QueueRow] | None) -> list[Action]:
        """`rows` is Slurm's list of the run's jobs, if it has just given one."""
        self.see(seen)
        actions = [] if rows is None else list(self._read_queue(rows, seen))
        for job in list(self.jobs):
            actions += self._judge(job, seen)
        actions += self._make_room()
        renewals = list(self._renewals(seen.now))
        actions += renewals
        actions += self._retire_expiring(seen.now, skip=[job for renewal in renewals for job in renewal.renews])
        if seen.now >= self._retry_at and not self.ending:
            actions += [self._replacement(group, count) for group, count in self._missing.items() if count]
        self.ending = self.ending or self._ending_by_loss()
        return actions

    def submitted(self, submit: Submit, queued: Sequence[Array]) -> None:
        new = jobs_of(queued)
        self.jobs += new
        for job in submit.renews:
            job.successors = new
        if submit.purpose == "replace":
            self._missing[submit.group.name] -= min(submit.workers, self._missing[submit.group.name])
        if not any(self._missing.values()):
            self._refused_since = 0

    def not_submitted(self, submit: Submit, error: IbstackError, now: float) -> None:
        self.note(f"Could not {submit.purpose} {plural(submit.workers, 'worker')}: {error.message}")
        if isinstance(error, SlurmDown):
            self._retry_at = now + _RETRY_SECONDS
            return
        self._refused_since = self._refused_since or now
        refused_for = now - self._refused_since
        self._retry_at = now + (_RETRY_SECONDS if submit.renews else min(2 + refused_for / 2, _SLOWEST_RETRY))
        self._must_make_room |= bool(submit.renews) and bool(_AT_JOB_LIMIT.search(error.message))
        if not self.jobs and refused_for > self.spec.startup_timeout:
            self._missing.clear()
            self._last_loss = Outcome("crashed", f"no worker job could be queued: {error.message}", error.hint), ""

    def _replacement(self, name: str, missing: int) -> Submit:
        """After a refusal, one job at a time: the limit may have room for no more."""
        group = self.record.group(name)
        one_job = group.workers_per_node * group.nodes_per_job
        return self._submit("replace", name, min(missing, one_job) if self._refused_since else missing)

    def _make_room(self) -> Iterator[Action]:
        """At the limit on jobs, the oldest retires first, while the others can take its data."""
        wanted, self._must_make_room = self._must_make_room, False
        is_settled = not any(self._missing.values()) and all(job.is_complete and not job.leaving for job in self.jobs)
        if wanted and is_settled and len(self.jobs) > 1:
            job = min(self.jobs, key=lambda job: job.deadline)
            job.leaving = True
            self._missing[job.array.group] += job.workers
            yield RetireJob(job)

    def _submit(
        self, purpose: Purpose, name: str, workers: int, renews: Sequence[WorkerJob] = (), width: int | None = None
    ) -> Submit:
        group = self.record.group(name)
        if width:
            group = replace(group, nodes_per_job=width)
        else:
            kept = self.size(name) - (0 if purpose == "grow" else workers)
            with suppress(InputError):  # The facts are old, so Slurm has the last word.
                group = plan_growth(self.record, self.site, name, size=kept, more=workers, held_jobs=len(self.jobs))
        placed = [(job.row.nodes if job.row else "", job.array.workers) for job in self.jobs]
        arrays = self.backend.arrays_for(group, workers, self._next_array, placed)
        self._next_array += len(arrays)
        return Submit(purpose, group, workers, arrays, renews)

    def _ending_by_loss(self) -> Ending | None:
        if not self._last_loss or self.jobs or any(self._missing.values()):
            return None
        outcome, log = self._last_loss
        if outcome.kind == "cancelled" and self.backend.cancel_reason:
            return Ending.because("cancelled", self.backend.cancel_reason)
        outlasted = (
            ("expired", "finished", "cancelled") if self.spec.starts_empty else ("expired", "finished") * self.adapts
        )
        return None if outcome.kind in outlasted else outcome.as_ending(log)

    def _read_queue(self, rows: Sequence[QueueRow], seen: Observation) -> Iterator[Action]:
        name, now = self.record.job_name, seen.now
        rows = mark_lasting(rows, self._reasons_seen, now)
        by_task = {(row.job_id, row.task or 0): row for row in rows if row.name == name("workers")}
        self.client_rows = [row for row in rows if row.name == name("clients")]
        for row in rows:
            if row.name == name("scheduler") and row.time_left is not None:
                self.scheduler_deadline = now + row.time_left
        for job in self.jobs:
            job.see_row(by_task.pop(job.key, None), now)
        for job in seen.retiring:
            by_task.pop(job.key, None)
        # The rest should have ended, or their sbatch or scancel was lost in an outage.
        strays = [row.slurm_id for row in by_task.values() if row.holds_on]
        if set(strays) - self._strays.keys():
            yield PollSoon()
        self._strays = {job_id: self._strays.get(job_id, now) for job_id in strays}
        yield Cancel([job_id for job_id, since in self._strays.items() if now - since > _STRAY_SECONDS])

    def _judge(self, job: WorkerJob, seen: Observation) -> Iterator[Action]:
        row, now = job.row, seen.now
        if self.spec.min_time and job.deadline and not job.running_since:  # Only Slurm knows what time it has got.
            yield PollSoon()
        if not job.is_silent:
            job.silent_since = 0
        elif not job.silent_since:
            job.silent_since = now
            yield PollSoon()
        if job.was_signalled:  # Only Slurm can tell a cancelled job from one that was pre-empted or timed out.
            explained = job.leaving or bool(seen.last_words(job).logged_state)
        else:
            explained = job.failure is not None or len(job.exits) == len(job.nodes)
        silent = job.silent_since and now - job.silent_since > _SILENCE_SECONDS
        late = job.running_since and not job.was_complete and now - job.running_since > self.spec.startup_timeout
        if job.forgotten or (row and row.ended) or explained or silent:
            yield from self._settle(job, outcome_of(job, seen.last_words(job)), now)
        elif row and row.hopeless:
            yield Cancel([job.slurm_id])
            reason = f"worker job {job.slurm_id} can never start: {row.why()}"
            yield from self._settle(job, Outcome("hopeless", reason, "change the request, and submit again."), now)
        elif row and late and not job.leaving:
            limit = format_duration(self.spec.startup_timeout)
            reason = f"worker job {job.slurm_id} on {row.nodes} was not ready within {limit} (startup_timeout)"
            yield from self._settle(job, Outcome("crashed", reason), now)

    def _settle(self, job: WorkerJob, outcome: Outcome, now: float) -> Iterator[Action]:
        self.jobs.remove(job)
        if not job.leaving and (outcome.kind in ("crashed", "lost") or (outcome.kind == "cancelled" and job.deadline)):
            self.on_loss(job, outcome)
        if not job.leaving and not job.successors:
            self._make_up_for(job, outcome)
        over = job.forgotten or job.was_signalled or (job.row and not job.row.holds_on)
        job.deadline = min(job.deadline, now + _SALVAGE_SECONDS)
        yield RetireJob(job, dead=[node for node, view in job.views.items() if over or not view.connected])
        yield PollSoon()

    def _make_up_for(self, job: WorkerJob, outcome: Outcome) -> None:
        spec, self._last_loss = self.spec, (outcome, job.log_name)
        can_do_without = spec.min_workers is not None and self.expected() >= spec.min_workers
        # An empty run is ready at once, so its first jobs show whether any can work.
        is_first_try = not (self._has_had_workers or self.jobs) if spec.starts_empty else not self.ready_at
        if outcome.kind in ("crashed", "hopeless") and is_first_try and not can_do_without:
            self.ending = self.ending or outcome.as_ending(job.log_name)
        elif outcome.kind == "expired" and spec.renew:
            self._missing[job.array.group] += job.workers
        elif outcome.kind in ("crashed", "lost", "hopeless"):
            if outcome.kind != "hopeless" and self._replaced < spec.max_replacements:
                self._replaced += 1
                self._missing[job.array.group] += job.workers
                sequel = f"replacing it ({self._replaced} of {spec.max_replacements})"
            else:
                self.has_given_up = True
                sequel = "not replacing it" + ("" if outcome.kind == "hopeless" else " (max_replacements)")
            self.note(f"{outcome.reason.rstrip('.')}; {sequel}.")
        elif outcome.kind == "cancelled" and not self.backend.cancel_reason:
            self.note("Worker jobs were cancelled with scancel, and are not replaced.")

    def _renewals(self, now: float) -> Iterator[Submit]:
        def is_due(job: WorkerJob) -> bool:
            lead = self.spec.retire_margin + min(job.lifetime(self.spec.time) / 4, 900)
            return 0 < job.deadline < min(now + lead, self.scheduler_deadline)

        for group in self.record.groups if self.spec.renew and now >= self._retry_at else ():
            due = list(filter(is_due, self._staying(group.name)))
            if workers := sum(job.workers for job in due):
                yield self._submit("renew", group.name, workers, due)

    def _retire_expiring(self, now: float, skip: Collection[WorkerJob]) -> Iterator[Action]:
        for place, job in enumerate(self.jobs):
            # In turn, so that data has somewhere to go and does not all move at once.
            turn = self.spec.retire_margin * (1.5 - (place + 1) / len(self.jobs) / 2)
            relieved = job.successors and all(new.leaving or new.is_complete for new in job.successors)
            if job.deadline and not job.leaving and job not in skip and (relieved or now > job.deadline - turn):
                if not job.successors and self.spec.renew and job.deadline < self.scheduler_deadline:
                    self._missing[job.array.group] += job.workers
                elif self.spec.starts_empty and not job.successors and not self.adapts:
                    self.note("Worker jobs are reaching their time limit. Scale again, or adapt, for new ones.")
                self._last_loss, job.leaving = (EXPIRED, ""), True
                yield RetireJob(job, is_expiring=True)

    def scale(self, workers: int, *, exactly: bool, nodes_per_job: int | None = None) -> list[Action]:
        """With `exactly`, busy jobs retire too, and single workers where whole jobs do not add up to the difference."""
        group, self._last_loss = self.record.groups[0].name, None
        if workers < self.size():
            self._missing[group] = 0
        if workers > self.size():
            return [self._submit("grow", group, workers - self.size(), width=nodes_per_job)]
        # Queued jobs go first, then idle ones, then those with the least data.
        staying = sorted(self._staying(group), key=lambda job: (job.connected_workers > 0, job.tasks, job.nbytes))
        surplus, chosen, actions = self.size() - workers, [], list[Action]()
        for job in staying:
            if job.workers <= surplus and (exactly or not job.tasks):
                surplus -= job.workers
                chosen.append(job)
        if exactly and surplus:
            job = next(job for job in staying if job not in chosen)
            if job.is_complete:
                actions.append(RetireWorkers(job, surplus))
            else:
                self._missing[group] = job.workers - surplus
                chosen.append(job)
        unstarted = [job for job in chosen if not job.deadline or not job.connected_workers]
        self.jobs = [job for job in self.jobs if job not in unstarted]
        for job in chosen:
            job.leaving = True
        actions += [RetireJob(job) for job in chosen if job not in unstarted]
        return [*actions, Cancel([job.slurm_id for job in unstarted])]
