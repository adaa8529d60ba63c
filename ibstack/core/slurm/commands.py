"""Slurm's command lines and answers as pure functions, for the login node and the scheduler alike."""

import getpass
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from ibstack.core.units import slurm_seconds

# Slurm shows some reasons in passing, as while it is reconfigured or an administrator edits a limit.
PERSISTENT_SECONDS = 30
_QUEUE_FORMAT = "%F|%K|%T|%L|%S|%N|%j|%r"
# Anything else, a state that a newer Slurm adds too, may still hold or get an allocation.
_ENDINGS = {
    "BOOT_FAIL": "lost its node, which failed to boot",
    "CANCELLED": "was cancelled",
    "COMPLETED": "ended",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed",
    "LAUNCH_FAILED": "could not be launched",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "reached its time limit",
}
_REASONS = {
    "None": "Slurm has yet to look at it",
    "Priority": "jobs of higher priority are ahead",
    "Resources": "the nodes are busy",
    "Dependency": "the scheduler's job has to start first",
    "BeginTime": "its start time has not come",
    "JobHeldUser": "you have put it on hold",
    "JobHeldAdmin": "an administrator has put it on hold",
    "JobArrayTaskLimit": "the array's limit on running tasks is reached",
    # sbatch has accepted them, so these last only as long as slurmdbd is down.
    "InvalidAccount": "Slurm does not know its account just now",
    "InvalidQOS": "Slurm does not know its QOS just now",
    "Licenses": "its licences are in use",
    "PartitionDown": "the partition is down",
    "PartitionInactive": "the partition is inactive",
    "ReqNodeNotAvail": "nodes that it needs are down or reserved",
    "Reservation": "its reservation has not begun",
    "JobLaunchFailure": "Slurm could not start the job script",
    "RaisedSignal": "its script was killed by a signal",
    "NonZeroExitCode": "its script exited with an error",
}
_HOPELESS = {
    "PartitionTimeLimit": "its time is over the partition's limit",
    "PartitionNodeLimit": "its node count is outside the partition's limits",
    "PartitionConfig": "it asks for more than the partition has",
    "BadConstraints": "no node meets its constraint",
    "DependencyNeverSatisfied": "it depends on a job that can no longer meet the dependency",
    "AccountNotAllowed": "its account may not use the partition",
    "QOSNotAllowed": "its QOS may not be used in the partition",
    "MaxMemPerLimit": "its memory is over the partition's limit",
}


@dataclass(frozen=True)
class QueueRow:
    job_id: str
    task: int | None
    state: str
    time_left: int | None
    start: str
    nodes: str
    name: str
    reason: str
    reason_has_persisted: bool = False
    """Whether Slurm has given the same hopeless reason for 30 seconds."""

    @property
    def ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def pending(self) -> bool:
        return self.state == "PENDING"

    @property
    def hopeless(self) -> bool:
        return self.looks_hopeless and self.reason_has_persisted

    @property
    def looks_hopeless(self) -> bool:
        """Pending for a reason that waiting does not clear."""
        per_job = re.fullmatch(r"(QOS|Assoc)(Max\w+Per(Job|Node)(Limit)?|Min\w+)", self.reason)
        return self.pending and (self.reason in _HOPELESS or per_job is not None)

    @property
    def could_not_open_log(self) -> bool:
        """For a job that has left no log. From Slurm 23.02 that failure shows as signal 53."""
        return self.ended and self.reason.startswith(("JobLaunchFailure", "RaisedSignal"))

    @property
    def may_have_failed_its_prolog(self) -> bool:
        """It had nodes, and Slurm gives no cause of its own."""
        has_no_cause = self.state in ("CANCELLED", "FAILED", "LAUNCH_FAILED") and not self.could_not_open_log
        return bool(self.nodes) and has_no_cause

    @property
    def slurm_id(self) -> str:
        return self.job_id if self.task is None else f"{self.job_id}_{self.task}"

    @property
    def is_active(self) -> bool:
        """It has or awaits an allocation, and is not on its way out."""
        return not self.ended and self.state not in ("COMPLETING", "REVOKED")

    def why(self) -> str:
        code = re.split("[,:]", self.reason)[0]
        words = _HOPELESS.get(code) or _REASONS.get(code)
        if not words and code.startswith(("QOS", "Assoc")):
            words = "it is over a limit of its " + ("QOS" if code.startswith("QOS") else "account")
        if not words:
            return self.reason
        return words if code == "None" else f"{words} ({self.reason})"

    def ending(self) -> str:
        words = ending_words(self.state)
        return f"{words}: {self.why()}" if self.state == "FAILED" and self.reason != "None" else words


def mark_persistent_reasons(
    rows: Iterable[QueueRow], first_seen: dict[str, float], now: float, *, has_alternatives: bool = False
) -> list[QueueRow]:
    """`first_seen` is kept by the caller from one look at the queue to the next, and is brought up to date.

    With `has_alternatives` a job may name several partitions, and Slurm then shows the reason of just one of them.
    """
    marked, before = [], dict(first_seen)
    first_seen.clear()
    for row in rows:
        key = f"{row.job_id} {row.reason}"
        counts = row.looks_hopeless and (not has_alternatives or row.reason == "DependencyNeverSatisfied")
        since = first_seen.setdefault(key, before.get(key, now)) if counts else now
        marked.append(replace(row, reason_has_persisted=now - since >= PERSISTENT_SECONDS))
    return marked


def ending_words(state: str) -> str:
    return _ENDINGS.get(state, f"is in Slurm's state {state}")


def slurm_command(program: Sequence[str], arguments: Iterable[str]) -> list[str]:
    """ssh joins its arguments and hands them to a shell, so they are quoted for it."""
    remote = any(PurePath(word).name in ("ssh", "rsh") for word in program[:-1])
    return [*program, *(map(shlex.quote, arguments) if remote else arguments)]


def user_name() -> str:
    try:
        import pwd

        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return getpass.getuser()


def queue_arguments(user: str, job_names: Iterable[str]) -> list[str]:
    names = ",".join(job_names)
    return [
        "--noheader",
        "--all",  # or jobs in hidden partitions would seem to be gone
        "--array",
        "--states=all",
        f"--user={user}",
        f"--name={names}",
        f"--format={_QUEUE_FORMAT}",
    ]


def parse_queue(output: str) -> list[QueueRow]:
    rows = []
    for fields in (line.split("|", 7) for line in output.splitlines()):
        if len(fields) == 8 and fields[0].isdigit():
            job_id, task, state, left, start, nodes, name, reason = fields
            index = int(task) if task.isdigit() else None
            start = start if start[:1].isdigit() else ""
            seconds = 0 if left == "INVALID" else slurm_seconds(left)  # as Slurm shows a job that is over its time
            rows.append(QueueRow(job_id, index, state, seconds, start, nodes, name, reason))
    # In a federation, a job's other copies are revoked when one starts. Alone, such a copy stands for one elsewhere.
    started = {row.slurm_id for row in rows if row.state != "REVOKED"}
    return [row for row in rows if row.state != "REVOKED" or row.slurm_id not in started]


def parse_job_id(output: str) -> str | None:
    """In either of sbatch's forms, among whatever a site's wrapper prints. None if that leaves a doubt."""
    for form in (r"Submitted batch job (\d+)", r"^(\d+)(?:;\S+)?\s*$"):
        if ids := set(re.findall(form, output, re.MULTILINE)):
            return str(ids.pop()) if len(ids) == 1 else None
    return None


def job_name_in(command: Sequence[str]) -> str:
    return next(word for word in command if "--job-name=" in word).strip("'").partition("=")[2]


def new_job_id(rows: Iterable[QueueRow], name: str, known: Collection[str]) -> str | None:
    """For a wrapper that says in its own words what it has queued."""
    return max((row.job_id for row in rows if row.name == name and row.job_id not in known), key=int, default=None)


def is_outage(message: str) -> bool:
    """Whether an error means that slurmctld did not answer, so that trying again can help."""
    signs = r"unable to contact|timed out|connection (refused|reset|closed)|no route|try again|temporarily|zero bytes"
    return was_turned_away(message) or bool(re.search(signs, message, re.I))


def was_turned_away(message: str) -> bool:
    """Whether slurmctld has certainly not acted, and asks to be tried again."""
    return bool(re.search(r"standby|rate limit|retry momentarily", message, re.I))
