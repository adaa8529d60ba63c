"""One array task as the scheduler sees it, and what its end means. No I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ibstack.core.run.files import Ending, Exit, Failure
from ibstack.core.run.reasons import NEVER_BEGAN, NO_LOG, RUNS_DIR_HINT, SETUP_STAGES, EndCode, exit_words
from ibstack.core.slurm.commands import QueueRow, ending_words
from ibstack.core.slurm.jobs import Array
from ibstack.core.units import format_duration

# How long a job that has fallen silent may wait for Slurm to say why.
_SILENCE_SECONDS = 20
# Workers that crash as they start have done so by then.
_SOUND_SECONDS = 30


class NodeView(NamedTuple):
    job_started: float = 0
    """0 until its agent has called in."""
    connected: bool = False
    workers: int = 0
    retired: int = 0
    tasks: int = 0
    nbytes: int = 0
    exit: Exit | None = None


class FinalMessages(NamedTuple):
    logged_state: str = ""
    """Slurm's, from its line in the job's log."""
    failure: Failure | None = None
    has_log: bool = True


class WorkerJob:
    def __init__(self, array: Array, task: int):
        self.array, self.task, self.key, self.log_name = array, task, (array.job_id, task), array.log_name(task)
        self.nodes = [array.node_id(node) for node in array.nodes_of(task)]
        self.row: QueueRow | None = None
        self.forgotten = False
        """Slurm answered, and no longer lists it."""
        self.running_since = self.deadline = self.silent_since = 0.0
        self.was_complete = self.leaving = False
        self.is_abandoned = False
        """It is to leave with no hand-over."""
        self.successors: list[WorkerJob] = []
        self.has_worked = False
        """Its workers have had a task, or have stayed up for a while."""
        self.follows_failure = False
        self._complete_since = 0.0
        self.see({}, 0, 0)

    def see(self, nodes: Mapping[str, NodeView], time_limit: int, now: float) -> None:
        self.views = {node: nodes.get(node, NodeView()) for node in self.nodes}
        views = self.views.values()
        self.workers = self.array.workers_of(self.task) - sum(view.retired for view in views)
        self.connected_workers = sum(view.workers for view in views)
        self.tasks, self.nbytes = sum(view.tasks for view in views), sum(view.nbytes for view in views)
        self.exits = [view.exit for view in views if view.exit]
        self.was_signalled = any(record.cancelled for record in self.exits)
        # One node of several may end in good order, when its workers have retired.
        self.is_silent = self.was_signalled or any(v.job_started and not v.connected and not v.exit for v in views)
        self.is_complete = self.connected_workers >= self.workers
        self.was_complete |= self.is_complete
        self._complete_since = (self._complete_since or now) if self.is_complete else 0
        self.has_worked |= self.is_complete and bool(self.tasks or now - self._complete_since >= _SOUND_SECONDS)
        if not self.deadline and (starts := [view.job_started for view in views if view.job_started]):
            self.deadline = min(starts) + time_limit

    def see_row(self, row: QueueRow | None, now: float) -> None:
        self.row, self.forgotten = row or self.row, row is None
        if row and row.state == "RUNNING":
            self.running_since = self.running_since or now
            self.deadline = now + row.time_left if row.time_left is not None else float("inf")

    def note_silence(self, now: float) -> bool:
        """Returns whether the job has just fallen silent."""
        is_new = self.is_silent and not self.silent_since
        self.silent_since = (self.silent_since or now) if self.is_silent else 0
        return is_new

    def lifetime(self, time_limit: int) -> float:
        """Under min_time it can be less than the limit that was asked for."""
        started = min(
            (view.job_started for view in self.views.values() if view.job_started), default=self.running_since
        )
        return min(self.deadline - started, time_limit)

    @property
    def slurm_id(self) -> str:
        in_array = self.row.task is not None if self.row else self.array.tasks > 1
        return f"{self.array.job_id}_{self.task}" if in_array else self.array.job_id

    @property
    def host(self) -> str:
        """The one on which it failed, else all of its own as Slurm writes them."""
        if self.exits:
            return (self.failure or self.exits[0]).host
        return self.row.nodes if self.row else ""

    @property
    def failure(self) -> Exit | None:
        """The first exit that neither the scheduler nor Slurm asked for."""
        return next((e for e in self.exits if not e.cancelled and (e.status or e.stage in SETUP_STAGES)), None)


def jobs_of(arrays: Iterable[Array]) -> list[WorkerJob]:
    return [WorkerJob(array, task) for array in arrays for task in range(array.tasks)]


@dataclass(frozen=True)
class Observation:
    now: float
    workers: int
    nodes: Mapping[str, NodeView]
    retiring: Collection[WorkerJob]
    final_messages: Callable[[WorkerJob], FinalMessages | None]
    """They are on the shared disk, and are read only once they have been asked for. Until then they are None."""
    is_idle: bool = False
    """Only its published data keeps the run from its idle timeout."""
    failed_to_retire: Collection[WorkerJob] = ()


_CODES: dict[str, EndCode] = {
    "hopeless": "cannot-start",
    "expired": "time-limit",
    "cancelled": "cancelled",
    "finished": "workers-retired",
}


class Outcome(NamedTuple):
    kind: Literal["crashed", "hopeless", "lost", "preempted", "expired", "cancelled", "finished"]
    reason: str
    hint: str = ""

    def as_ending(self, log: str) -> Ending:
        """Of a run that cannot go on without that job."""
        ending = Ending.because(_CODES.get(self.kind, "workers-failed"), self.reason, self.hint)
        return replace(ending, log=log) if ending.state == "failed" else ending


EXPIRED = Outcome("expired", "the worker jobs reached their time limit", "raise time, or set renew.")


def end_of(job: WorkerJob, seen: Observation, startup_timeout: int) -> Outcome | None:
    """How the job has ended, or why it must. None while it goes on, or while the cause is not yet known."""
    row, now = job.row, seen.now
    if job.was_signalled:  # Only Slurm can tell a cancelled job from one that was pre-empted or timed out.
        is_explained = job.leaving or bool((words := seen.final_messages(job)) and words.logged_state)
    else:
        is_explained = job.failure is not None or len(job.exits) == len(job.nodes)
    is_silent = job.silent_since and now - job.silent_since > _SILENCE_SECONDS
    if job.forgotten or (row and row.ended) or is_explained or is_silent:
        words = seen.final_messages(job)
        return _outcome_of(job, words) if words else None
    if row and row.hopeless:
        reason = f"worker job {job.slurm_id} can never start: {row.why()}"
        return Outcome("hopeless", reason, "change the request, and submit again.")
    is_late = job.running_since and not job.was_complete and now - job.running_since > startup_timeout
    if row and is_late and not job.leaving:
        limit = format_duration(startup_timeout)
        return Outcome(
            "crashed", f"worker job {job.slurm_id} on {row.nodes} was not ready within {limit} (startup_timeout)"
        )
    return None


def _outcome_of(job: WorkerJob, words: FinalMessages) -> Outcome:
    row, failure = job.row, job.failure
    state = row.state if row and row.ended else words.logged_state
    subject = f"worker job {job.slurm_id}" + (f" on {job.host}" if job.host else "")

    if row and row.could_not_open_log and not (words.has_log or job.exits):
        return Outcome("crashed", f"{subject} {NO_LOG}", RUNS_DIR_HINT)
    if row and row.may_have_failed_its_prolog and not (words.has_log or job.exits):
        return Outcome("lost", f"{subject} {NEVER_BEGAN}", "`sinfo -R` says why a node was drained.")
    if state == "PREEMPTED":
        return Outcome("preempted", f"{subject} {ending_words(state)}")
    if state in ("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"):
        return Outcome("lost", f"{subject} {ending_words(state)}")
    if state == "TIMEOUT":
        return EXPIRED
    if state == "CANCELLED" or (not state and not failure and job.was_signalled):
        return Outcome("cancelled", "its worker jobs were cancelled")
    if job.was_signalled and not failure:  # as in the grace time of a pre-emption
        return Outcome("preempted" if job.was_complete else "lost", f"{subject} was told to end")
    if words.failure:
        return Outcome("crashed", f"{subject} failed: {words.failure.error}", words.failure.hint)
    if failure:
        table = exit_words("failed: its agent ")
        how = table.get(failure.stage) or table.get(str(failure.status), table["other"])
        return Outcome("crashed", f"{subject} {how.replace('STATUS', str(failure.status))}")
    if state == "COMPLETED" or (len(job.exits) == len(job.nodes) and not state):
        return Outcome("finished", "all of its workers were retired")
    if row and state:
        return Outcome("crashed", f"{subject} {row.ending()}")
    return Outcome("lost", f"{subject} fell silent")
