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
from ibstack.core.slurm.commands import QueueRow, mark_persistent_reasons
from ibstack.core.slurm.jobs import Array
from ibstack.core.slurm.site import Site
from ibstack.core.units import plural
from ibstack.runtime.scheduler.actions import Action, Cancel, PollSoon, Purpose, RetireJob, RetireWorkers, Submit
from ibstack.runtime.scheduler.failures import FailureStreak
from ibstack.runtime.scheduler.retirement_rules import JobTimeLeft
from ibstack.runtime.scheduler.worker_jobs import EXPIRED, Observation, Outcome, WorkerJob, end_of, jobs_of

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
        self.first_pool = record.groups[0].name
        self.adapting = {name for name, pool in self.spec.all_pools().items() if pool.adapt}
        self._specs = {group.name: self.spec.for_group(group.name) for group in record.groups}
        self._failures = {name: FailureStreak(self.spec.max_replacements) for name in self._specs}
        self._why_empty: dict[str, str] = {}
        """By pool: how its last job ended, unless the user has chosen its size since."""
        self._given_back: Counter[str] | None = None
        """While the run is idle: the workers that come back with its next client."""
        self._missing = Counter({group.name: group.workers for group in record.groups})
        """Workers that no job stands for yet, by group."""
        self._next_array = 0
        self._retry_at = self._refused_since = 0.0
        self._must_make_room = False
        """A renewal was refused, perhaps for the number of the run's jobs."""
        self._reasons_seen: dict[str, float] = {}
        self._has_had_workers = self._has_changed = False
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

    def may_grow(self, pool: str) -> bool:
        return not (self._failures[pool].has_given_up or self.ending or self._given_back is not None)

    def workers_are_coming(self, pool: str) -> bool:
        """Or are there already."""
        adapts = pool in self.adapting and not self._failures[pool].has_given_up
        return bool(adapts or self.size(pool) or (self._given_back and self._given_back[pool]))

    def why_empty(self, pool: str) -> str:
        return self._why_empty.get(pool, "")

    def wants_new_scheduler(self, now: float) -> bool:
        """Whether the first jobs are all still queued, and the scheduler's own would now cut them short."""
        is_queued = self.jobs and all(job.row and job.row.pending and not job.deadline for job in self.jobs)
        enough = min(max(spec.time for spec in self._specs.values()), self.record.scheduler_time / 2)
        return bool(is_queued) and not self._has_changed and self.scheduler_deadline - now < enough

    def size(self, group: str) -> int:
        """The workers that a pool is meant to have."""
        return sum(job.workers for job in self._staying(group)) + self._missing[group]

    def expected(self) -> int:
        return sum(self.size(group.name) for group in self.record.groups)

    def ends_at(self) -> float:
        last = max((job.deadline for job in self.jobs), default=0)
        return (
            self.scheduler_deadline
            if self.spec.renew or self.adapting or self.spec.starts_empty or not last
            else min(last, self.scheduler_deadline)
        )

    def outlook(self, now: float) -> JobTimeLeft:
        staying = [job for job in self.jobs if job.deadline and not job.leaving]
        left = max((job.deadline - now for job in staying), default=0)
        renews = self.spec.renew and now + left < self.scheduler_deadline
        return JobTimeLeft(max(spec.time for spec in self._specs.values()), left, renews or bool(self.adapting))

    def see(self, seen: Observation) -> None:
        """Takes in what is known of the nodes."""
        for job in self.jobs:
            job.see(seen.nodes, self._specs[job.array.group].time, seen.now)
            if job.follows_failure and job.has_worked:
                job.follows_failure = False
                self._failures[job.array.group].reset()
        self._has_had_workers |= bool(seen.workers)
        expected = self.expected()
        enough = seen.workers >= min(self.spec.min_workers or expected, expected)
        if not self.ready_at and enough and not self.ending and not self._ending_without_workers():
            self.ready_at = seen.now

    def decide(self, seen: Observation, rows: Sequence[QueueRow] | None) -> list[Action]:
        """`rows` is Slurm's list of the run's jobs, if it has just given one."""
        self.see(seen)
        actions = [] if rows is None else list(self._read_queue(rows, seen))
        for job in list(self.jobs):
            actions += self._check_job(job, seen)
        actions += self._end_unretired(seen.failed_to_retire)
        actions += self._follow_idleness(seen.is_idle)
        actions += self._make_room()
        renewals = list(self._renewals(seen.now))
        actions += renewals
        actions += self._retire_expiring(seen.now, skip=[job for renewal in renewals for job in renewal.renews])
        if seen.now >= self._retry_at and not self.ending:
            actions += [self._replacement(group, count) for group, count in self._missing.items() if count]
        self.ending = self.ending or self._ending_without_workers()
        return actions

    def submitted(self, submit: Submit, queued: Sequence[Array]) -> None:
        new = jobs_of(queued)
        self.jobs += new
        for job in new:
            job.follows_failure = bool(self._failures[submit.group.name].length)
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
        self._failures[submit.group.name].bad_nodes.clear()  # The partition may have no others.
        self._refused_since = self._refused_since or now
        refused_for = now - self._refused_since
        self._retry_at = now + (_RETRY_SECONDS if submit.renews else min(2 + refused_for / 2, _SLOWEST_RETRY))
        self._must_make_room |= bool(submit.renews) and bool(_AT_JOB_LIMIT.search(error.message))
        if refused_for > self.spec.startup_timeout and not self._staying(pool := submit.group.name):
            self._missing[pool], self._failures[pool].has_given_up = 0, True
            self._lose(pool, Outcome("crashed", f"no worker job could be queued: {error.message}", error.hint))

    def not_grown(self, pool: str, error: IbstackError) -> None:
        """Adapt could not queue its jobs. It keeps trying while the pool has others, or while Slurm is down."""
        self.note(f"Could not adapt: {error.message}")
        self._failures[pool].bad_nodes.clear()
        if not (self.size(pool) or isinstance(error, SlurmDown) or self._failures[pool].count_failure()):
            self._why_empty[pool] = f"no worker job could be queued: {error.message}"

    def _lose(self, pool: str, outcome: Outcome, log: str = "") -> None:
        self._last_loss, self._why_empty[pool] = (outcome, log), outcome.reason

    def _end_unretired(self, jobs: Collection[WorkerJob]) -> Iterator[Action]:
        for job in jobs:
            if job in self.jobs and not job.leaving:  # Only some of its workers were to go.
                job.leaving = True
                self._missing[job.array.group] += job.workers
            yield Cancel([job.slurm_id])

    def _follow_idleness(self, is_idle: bool) -> Iterator[Action]:
        """An idle run keeps only the jobs that hold its published data."""
        if is_idle and self._given_back is None:
            successors = {new for job in self.jobs for new in job.successors}
            staying = (job for pool in self._specs for job in self._staying(pool))
            spare = [job for job in staying if not job.nbytes and job not in successors]
            self._given_back, self._missing, self._last_loss = self._missing, Counter(), None
            for job in spare:
                self._given_back[job.array.group] += job.workers
            if spare:
                self.note("The run is idle, and keeps only the nodes with published data until a client connects.")
            yield from self._retire_or_cancel(spare)
        elif not is_idle and self._given_back is not None:
            self._missing.update({pool: n for pool, n in self._given_back.items() if pool not in self.adapting})
            self._given_back = None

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
        self._has_changed = True
        return Submit(purpose, group, workers, arrays, renews, tuple(self._failures[name].bad_nodes))

    def _ending_without_workers(self) -> Ending | None:
        if not self._last_loss or self.jobs or any(self._missing.values()):
            return None
        outcome, log = self._last_loss
        if outcome.kind == "cancelled" and self.backend.cancel_reason:
            return Ending.because("cancelled", self.backend.cancel_reason)
        if outcome.kind == "cancelled":
            is_outlasted = self.spec.starts_empty
        elif outcome.kind in ("expired", "finished"):
            is_outlasted = self.spec.starts_empty or bool(self.adapting)
        else:
            is_outlasted = any(map(self.workers_are_coming, self._specs))
        return None if is_outlasted else outcome.as_ending(log)

    def _read_queue(self, rows: Sequence[QueueRow], seen: Observation) -> Iterator[Action]:
        name, now = self.record.job_name, seen.now
        rows = mark_persistent_reasons(
            rows, self._reasons_seen, now, has_alternatives=self.spec.names_several_partitions
        )
        by_task = {(row.job_id, row.task or 0): row for row in rows if row.name == name("workers")}
        self.client_rows = [row for row in rows if row.name == name("clients")]
        for row in rows:
            if row.name == name("scheduler") and row.state == "RUNNING" and row.time_left is not None:
                self.scheduler_deadline = now + row.time_left
        for job in self.jobs:
            job.see_row(by_task.pop(job.key, None), now)
        for job in seen.retiring:
            by_task.pop(job.key, None)
        # The rest should have ended, or their sbatch or scancel was lost in an outage.
        strays = [row.slurm_id for row in by_task.values() if row.is_active]
        if set(strays) - self._strays.keys():
            yield PollSoon()
        self._strays = {job_id: self._strays.get(job_id, now) for job_id in strays}
        yield Cancel([job_id for job_id, since in self._strays.items() if now - since > _STRAY_SECONDS])

    def _check_job(self, job: WorkerJob, seen: Observation) -> Iterator[Action]:
        spec = self._specs[job.array.group]
        if job.note_silence(seen.now):
            yield PollSoon()
        if spec.min_time and job.deadline and not job.running_since:  # Only Slurm knows what time it has got.
            yield PollSoon()
        if outcome := end_of(job, seen, spec.startup_timeout):
            if outcome.kind == "hopeless":
                yield Cancel([job.slurm_id])
            yield from self._remove_ended_job(job, outcome, seen.now)

    def _remove_ended_job(self, job: WorkerJob, outcome: Outcome, now: float) -> Iterator[Action]:
        self.jobs.remove(job)
        was_cancelled_running = outcome.kind == "cancelled" and job.deadline
        if not job.leaving and (outcome.kind in ("crashed", "lost", "preempted") or was_cancelled_running):
            self.on_loss(job, outcome)
        if not job.leaving and not job.successors:
            self._replace_lost_job(job, outcome)
        over = job.forgotten or job.was_signalled or (job.row and not job.row.is_active)
        job.deadline = min(job.deadline, now + _SALVAGE_SECONDS)
        yield RetireJob(job, dead=[node for node, view in job.views.items() if over or not view.connected])
        yield PollSoon()

    def _replace_lost_job(self, job: WorkerJob, outcome: Outcome) -> None:
        spec, pool = self.spec, job.array.group
        self._lose(pool, outcome, job.log_name)
        can_do_without = spec.min_workers is not None and self.expected() >= spec.min_workers
        # An empty run is ready at once, so its first jobs show whether any can work.
        is_first_try = not (self._has_had_workers or self.jobs) if spec.starts_empty else not self.ready_at
        if outcome.kind in ("crashed", "hopeless") and is_first_try and not can_do_without:
            self.ending = self.ending or outcome.as_ending(job.log_name)
        elif outcome.kind == "expired" and spec.renew:
            self._missing[job.array.group] += job.workers
        elif outcome.kind in ("crashed", "lost", "preempted", "hopeless"):
            if self._failures[pool].may_replace(job, outcome):
                self._missing[pool] += job.workers
                sequel = "replacing it"
                if outcome.kind != "preempted":
                    sequel += f" ({self._failures[pool].length} of {spec.max_replacements})"
            else:
                sequel = "not replacing it" + ("" if outcome.kind == "hopeless" else " (max_replacements)")
            self.note(f"{outcome.reason.rstrip('.')}; {sequel}.")
        elif outcome.kind == "cancelled" and not self.backend.cancel_reason:
            self.note("Worker jobs were cancelled with scancel, and are not replaced.")

    def _renewals(self, now: float) -> Iterator[Submit]:
        def is_due(job: WorkerJob) -> bool:
            spec = self._specs[job.array.group]
            lead = spec.retire_margin + min(job.lifetime(spec.time) / 4, 900)
            return 0 < job.deadline < min(now + lead, self.scheduler_deadline)

        for group in self.record.groups if self.spec.renew and now >= self._retry_at else ():
            due = list(filter(is_due, self._staying(group.name)))
            if workers := sum(job.workers for job in due):
                yield self._submit("renew", group.name, workers, due)

    def _retire_expiring(self, now: float, skip: Collection[WorkerJob]) -> Iterator[Action]:
        for place, job in enumerate(self.jobs):
            # In turn, so that data has somewhere to go and does not all move at once.
            turn = self._specs[job.array.group].retire_margin * (1.5 - (place + 1) / len(self.jobs) / 2)
            relieved = job.successors and all(new.leaving or new.is_complete for new in job.successors)
            if job.deadline and not job.leaving and job not in skip and (relieved or now > job.deadline - turn):
                if not job.successors and self.spec.renew and job.deadline < self.scheduler_deadline:
                    self._missing[job.array.group] += job.workers
                elif self.spec.starts_empty and not job.successors and job.array.group not in self.adapting:
                    self.note("Worker jobs are reaching their time limit. Scale again, or adapt, for new ones.")
                if job.has_worked:
                    self._failures[job.array.group].reset()
                job.leaving = True
                self._lose(job.array.group, EXPIRED)
                yield RetireJob(job, is_expiring=True)

    def start_afresh(self, pool: str) -> None:
        """The user asks for a size, and may have mended what made jobs fail."""
        self._failures[pool].reset()
        self._why_empty.pop(pool, None)
        if self._given_back:
            self._given_back[pool] = 0

    def scale(
        self,
        workers: int,
        group: str,
        *,
        exactly: bool,
        nodes_per_job: int | None = None,
        leaving: Collection[str] = (),
    ) -> list[Action]:
        """With `exactly`, busy jobs retire too, and single workers where whole jobs do not add up to the difference.

        The jobs of the nodes in `leaving` go first, then queued jobs, then idle ones, then those with the least data.
        """
        self._last_loss, self._has_changed = None, True
        if workers < self.size(group):
            self._missing[group] = 0
        if workers > self.size(group):
            return [self._submit("grow", group, workers - self.size(group), width=nodes_per_job)]
        staying = sorted(
            self._staying(group),
            key=lambda job: (set(job.nodes).isdisjoint(leaving), job.connected_workers > 0, job.tasks, job.nbytes),
        )
        surplus, chosen, actions = self.size(group) - workers, [], list[Action]()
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
        return [*actions, *self._retire_or_cancel(chosen)]

    def _retire_or_cancel(self, chosen: Sequence[WorkerJob]) -> list[Action]:
        unstarted = [job for job in chosen if not job.deadline or not job.connected_workers]
        self.jobs = [job for job in self.jobs if job not in unstarted]
        for job in chosen:
            job.leaving = True
        retirements = [RetireJob(job) for job in chosen if job not in unstarted]
        return [*retirements, Cancel([job.slurm_id for job in unstarted])]
