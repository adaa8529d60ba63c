"""One array task as the scheduler sees it, and what its end means."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ibstack.core.files import read_json
from ibstack.core.jobs import Array
from ibstack.core.rundir import RunDirectory
from ibstack.core.slurm import QueueRow

_STAGES = {"prologue": "in its prologue", "scratch": "while making its scratch folder"}
_APPTAINER_FAILED = 255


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
    exits: list[dict[str, Any]] = field(default_factory=list)
    leaving: bool = False
    successors: list[WorkerJob] = field(default_factory=list)

    @property
    def nodes(self) -> list[str]:
        return [self.array.node_id(node) for node in self.array.nodes_of(self.task)]

    @property
    def slurm_id(self) -> str:
        in_array = self.row.task is not None if self.row else self.array.tasks > 1
        return f"{self.array.job_id}_{self.task}" if in_array else self.array.job_id

    @property
    def log_name(self) -> str:
        return self.array.log_name(self.task)


class Outcome(NamedTuple):
    kind: str
    """crashed, lost, expired, cancelled or finished."""
    reason: str
    hint: str = ""


def outcome_of(job: WorkerJob, run: RunDirectory) -> Outcome:
    state = job.row.state if job.row and job.row.ended else ""
    failure = next((record for record in job.exits if record.get("status") and not record.get("cancelled")), None)
    host = (failure or next(iter(job.exits), {})).get("host") or (job.row.nodes if job.row else "")
    subject = f"worker job {job.slurm_id}" + (f" on {host}" if host else "")
    ending = f"{subject} {job.row.ending()}" if job.row and state else ""

    if state in ("NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "OUT_OF_MEMORY"):
        return Outcome("lost", ending)
    if state == "TIMEOUT":
        return Outcome("expired", "the worker jobs reached their time limit", "raise time, or set renew.")
    if state == "CANCELLED" or (not state and not failure and any(record.get("cancelled") for record in job.exits)):
        return Outcome("cancelled", "its worker jobs were cancelled")
    for report in (read_json(run.nodes / f"{node}.json") for node in job.nodes):
        if "error" in report:
            return Outcome("crashed", f"{subject} failed: {report['error']}", report.get("hint", ""))
    if failure:
        status = failure["status"]
        default = "because its container did not start" if status == _APPTAINER_FAILED else "in its container"
        where = _STAGES.get(failure.get("stage", ""), default)
        return Outcome("crashed", f"{subject} failed {where}: its script exited with status {status}")
    if state == "COMPLETED" or (job.exits and not state):
        return Outcome("finished", "all of its workers were retired")
    return Outcome("crashed", ending) if state else Outcome("lost", f"{subject} fell silent")
