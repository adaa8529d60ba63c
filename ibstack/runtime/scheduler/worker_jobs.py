"""One array task as the scheduler sees it, and what its end means."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ibstack.core.files import read_json, tail
from ibstack.core.run.directory import RunDirectory
from ibstack.core.slurm.commands import QueueRow, ending_words
from ibstack.core.slurm.jobs import Array

_STAGES = {"prologue": "in its prologue", "scratch": "while making its scratch folder"}
_CONTAINER_DID_NOT_START = (126, 127, 255)
_LOGGED_CAUSES = {
    "PREEMPTION": "PREEMPTED",
    "JOB REQUEUE": "PREEMPTED",
    "NODE FAILURE": "NODE_FAIL",
    "TIME LIMIT": "TIMEOUT",
}


@dataclass(eq=False)
class WorkerJob:
    array: Array
    task: int
    row: QueueRow | None = None
    forgotten: bool = False
    """Slurm answered, and no longer lists it."""
    running_since: float = 0
    deadline: float = 0
    silent_since: float = 0
    was_complete: bool = False
    """All of its workers have been connected."""
    exits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """How its script ended, by node."""
    leaving: bool = False
    successors: list[WorkerJob] = field(default_factory=list)

    @property
    def nodes(self) -> list[str]:
        return [self.array.node_id(node) for node in self.array.nodes_of(self.task)]

    @property
    def key(self) -> tuple[str, int]:
        return self.array.job_id, self.task

    @property
    def slurm_id(self) -> str:
        in_array = self.row.task is not None if self.row else self.array.tasks > 1
        return f"{self.array.job_id}_{self.task}" if in_array else self.array.job_id

    @property
    def log_name(self) -> str:
        return self.array.log_name(self.task)

    @property
    def failure(self) -> dict[str, Any] | None:
        """The first exit that neither the scheduler nor Slurm asked for."""
        unasked = (record for record in self.exits.values() if not record.get("cancelled"))
        return next((record for record in unasked if record.get("status") or record.get("stage") in _STAGES), None)

    @property
    def was_signalled(self) -> bool:
        return any(record.get("cancelled") for record in self.exits.values())


class Outcome(NamedTuple):
    kind: str
    """crashed, lost, expired, cancelled or finished."""
    reason: str
    hint: str = ""


EXPIRED = Outcome("expired", "the worker jobs reached their time limit", "raise time, or set renew.")


def logged_state(job: WorkerJob, run: RunDirectory) -> str:
    """While a job is ending, which can take minutes, squeue does not say why. Slurm's line in its log does."""
    line = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT .*", tail(run.logs / job.log_name, 200))
    if not line:
        return ""
    return next((state for cause, state in _LOGGED_CAUSES.items() if f"DUE TO {cause}" in line[0]), "CANCELLED")


def outcome_of(job: WorkerJob, run: RunDirectory) -> Outcome:
    row, failure = job.row, job.failure
    state = row.state if row and row.ended else logged_state(job, run)
    host = (failure or next(iter(job.exits.values()), {})).get("host") or (row.nodes if row else "")
    subject = f"worker job {job.slurm_id}" + (f" on {host}" if host else "")

    if state in ("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "OUT_OF_MEMORY"):
        return Outcome("lost", f"{subject} {ending_words(state)}")
    if state == "TIMEOUT":
        return EXPIRED
    if state == "CANCELLED" or (not state and not failure and job.was_signalled):
        return Outcome("cancelled", f"{subject} was cancelled")
    if job.was_signalled and not failure:  # as in the grace time of a pre-emption
        return Outcome("lost", f"{subject} was told to end")
    for report in (read_json(run.nodes / f"{node}.json") for node in job.nodes):
        if "error" in report:
            return Outcome("crashed", f"{subject} failed: {report['error']}", report.get("hint", ""))
    if failure:
        return Outcome("crashed", f"{subject} failed{_how(failure)}")
    if state == "COMPLETED" or (len(job.exits) == len(job.nodes) and not state):
        return Outcome("finished", "all of its workers were retired")
    if row and state:
        return Outcome("crashed", f"{subject} {row.ending()}")
    return Outcome("lost", f"{subject} fell silent")


def _how(failure: dict[str, Any]) -> str:
    status = failure.get("status", 0)
    if where := _STAGES.get(failure.get("stage", "")):
        return f" {where}: its script exited with status {status}"
    if status in _CONTAINER_DID_NOT_START:
        return f" because its container did not start: its script exited with status {status}"
    if status - 128 in signal.valid_signals():
        return f": its agent died of signal {status - 128} ({signal.strsignal(status - 128)})"
    return f": its agent exited with status {status}"
