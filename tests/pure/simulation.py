"""The scheduler's decisions against a made-up Slurm, on a clock that a test turns a second at a time."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ibstack.core.backends.selection import backend_of
from ibstack.core.errors import IbstackError
from ibstack.core.run.files import AdaptRequest, Exit, RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import QueueRow
from ibstack.core.slurm.jobs import Array
from ibstack.core.slurm.site import Site
from ibstack.core.submission import Draft, plan_submission
from ibstack.runtime.scheduler.actions import Cancel, FailWaitingTasks, RetireJob, Submit, WarnClients
from ibstack.runtime.scheduler.adapt import AdaptPolicy
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.stop_conditions import StopConditions, Usage
from ibstack.runtime.scheduler.stranded import StrandedTasks
from ibstack.runtime.scheduler.worker_jobs import FinalMessages, NodeView, Observation

START = 1000.0
JOINING_SECONDS = 2


def plan(spec, path=Path("/runs/trial"), site=None, workdir="/", **facts):
    record = RunRecord(path.name, "token", "user", START, spec.image, workdir, (), 0, {}, spec=spec, **facts)
    return plan_submission(Draft(path, record, ("true",)), site or Site())


def planned(path=Path("/runs/trial"), site=None, workdir="/", python="python", client_jobs=0, **settings):
    """With no image, so that its files can be written where there is no Apptainer."""
    return plan(Spec(image="none", **settings), path, site, workdir, python=python, client_jobs=client_jobs)


@dataclass
class SlurmJob:
    array: Array
    task: int
    fate: str
    """How its start goes: well, hangs, prologue (which fails), launch (which fails) or held."""
    starts_at: float
    state: str = "PENDING"
    reason: str = "None"
    has_called: bool = False
    is_connected: bool = False
    nbytes: int = 0
    exit: Exit | None = None
    final_messages: FinalMessages = FinalMessages()  # noqa: RUF009

    @property
    def host(self):
        return f"n{self.array.job_id}-{self.task}"

    def end(self, state, exit=None, reason="None"):
        self.state, self.exit, self.reason, self.is_connected = state, exit, reason, False


class Simulation:
    def __init__(self, site=None, fate="well", **settings):
        submission = planned(site=site, **{"workers_per_node": 1} | settings)
        self.record, self.spec, self.now = submission.record, submission.record.spec, START
        backend = backend_of(self.record, submission.draft.path, "workers")
        self.fleet = Fleet(self.record, backend, site, START)
        self.rules = StopConditions(self.spec.idle_timeout, START, backend.out_of_time)
        self.adapt = self.spec.adapt and AdaptPolicy(
            self.record.groups[0], AdaptRequest(*self.spec.adapt, self.spec.adapt_wait)
        )
        self.stranded, self.told, self.has_data, self.submits = StrandedTasks(), [], False, []
        self.jobs, self.retirements, self.sizes, self.ending = [], [], [0], None
        self.fate, self.queue_seconds, self.demand, self.is_in_use = fate, 1, 0, True
        self.sbatch_error, self.sbatch_queues_anyway, self.slurm_answers = None, False, True
        self.most_jobs, self.granted_time = math.inf, self.spec.time
        self.fleet.begin(self._queue(submission.resources.arrays))

    @property
    def elapsed(self):
        return self.now - START

    @property
    def workers(self):
        return sum(job.array.workers_of(job.task) for job in self.jobs if job.is_connected)

    def states(self):
        return [job.state for job in self.jobs]

    def run(self, seconds):
        """Or until the run ends."""
        for _ in range(seconds):
            if not self.ending:
                self._step()
        return self

    def until(self, condition, seconds=3600):
        """Returns how long it took."""
        start = self.now
        while not condition():
            assert self.now - start < seconds and not self.ending, (self.ending, self.fleet.notes)
            self._step()
        return self.now - start

    def scale(self, workers):
        self.fleet.start_afresh("cpu")
        self._act(self.fleet.scale(workers, "cpu", exactly=True))

    def _queue(self, arrays):
        queued = [replace(array, job_id=str(100 + array.number)) for array in arrays]
        starts_at = self.now + self.queue_seconds
        self.jobs += [SlurmJob(array, task, self.fate, starts_at) for array in queued for task in range(array.tasks)]
        return queued

    def _step(self):
        self.now += 1
        for job in self.jobs:
            self._advance(job)
        self._act(self.fleet.decide(self._observation(), self._rows() if self.slurm_answers else None))
        if self.adapt:
            try:
                self._act(self.adapt.decide(self.fleet, self.demand, self.now))
            except IbstackError as error:
                self.fleet.not_grown("cpu", error)
        waiting = [frozenset(["cpu"])] if self.demand and not self.workers else []
        self._act(self.stranded.decide(self.fleet, waiting, self.now))
        if self.workers != self.sizes[-1]:
            self.sizes.append(self.workers)
        usage = Usage(
            self.now, self.fleet.scheduler_deadline - self.now, self.is_in_use, has_published_data=self.has_data
        )
        self.ending = self.fleet.ending or self.rules.ending(usage)

    def _advance(self, job):
        age = self.now - job.starts_at
        if job.state == "PENDING" and age >= 0 and job.fate != "held":
            job.state = "RUNNING"
        elif job.state != "RUNNING":
            return
        elif age >= self.granted_time:
            job.end("TIMEOUT")
        elif job.fate == "launch":
            job.end("FAILED", reason="JobLaunchFailure")
            job.final_messages = FinalMessages(has_log=False)
        elif job.fate == "prologue":
            job.end("FAILED", Exit(1, "prologue", host=job.host))
        elif job.fate == "well" and age >= JOINING_SECONDS and not job.has_called:
            job.has_called = job.is_connected = True

    def _observation(self):
        nodes = {
            job.array.node_id(node): NodeView(
                job.starts_at * job.has_called,
                job.is_connected,
                job.array.workers_on(node) * job.is_connected,
                nbytes=job.nbytes,
                exit=job.exit,
            )
            for job in self.jobs
            for node in job.array.nodes_of(job.task)
        }
        return Observation(
            self.now, self.workers, nodes, (), lambda job: self._find(job).final_messages, self.rules.is_idle
        )

    def _find(self, seen):
        return next(job for job in self.jobs if (job.array.job_id, job.task) == seen.key)

    def _rows(self):
        def row(job):
            left = int(self.granted_time - max(self.now - job.starts_at, 0))
            name = self.record.job_name("workers")
            return QueueRow(job.array.job_id, job.task, job.state, left, "", job.host, name, job.reason)

        return list(map(row, self.jobs))

    def _act(self, actions):
        for action in actions:
            if isinstance(action, Submit):
                self.submits.append(action)
                self._submit(action)
            elif isinstance(action, FailWaitingTasks | WarnClients):
                self.told.append(action)
            elif isinstance(action, Cancel):
                for job in self.jobs:
                    if {job.array.job_id, f"{job.array.job_id}_{job.task}"} & set(action.job_ids):
                        job.end("CANCELLED")
            elif isinstance(action, RetireJob) and (job := self._find(action.job)).is_connected:
                self.retirements.append(self.elapsed)
                job.end("COMPLETED", Exit(0, "container", host=job.host))

    def _submit(self, submit):
        live = sum(job.state in ("PENDING", "RUNNING") for job in self.jobs)
        if live + sum(array.tasks for array in submit.arrays) > self.most_jobs:
            self.fleet.not_submitted(submit, IbstackError("QOSMaxSubmitJobPerUserLimit"), self.now)
            return
        if not isinstance(self.sbatch_error, IbstackError):
            self.fleet.submitted(submit, self._queue(submit.arrays))
            return
        if self.sbatch_queues_anyway:
            self._queue(submit.arrays)
        if submit.purpose == "grow":
            raise self.sbatch_error
        self.fleet.not_submitted(submit, self.sbatch_error, self.now)
