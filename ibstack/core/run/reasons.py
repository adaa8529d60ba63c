"""Why a run or a job is as it is: codes for programs, and the words for what Slurm and the job scripts report."""

import signal
from typing import Literal

StopCode = Literal[
    "stop", "shutdown", "cancelled", "time-limit", "idle", "clients-finished", "workers-retired", "owner-gone"
]
FailureCode = Literal[
    "not-submitted",
    "cannot-start",
    "scheduler-failed",
    "workers-failed",
    "client-failed",
    "directory-removed",
    "unknown",
]
EndCode = StopCode | FailureCode
LiveCode = Literal["", "submitting", "queued", "starting", "retiring", "retirement-stuck"]

RETIREMENT_IS_STUCK = "Some workers that are to retire stay for now: no other worker can take over from them."
SETUP_STAGES = ("prologue", "scratch", "signature")
OOM_KILLER = "the kernel's OOM killer"
NEVER_BEGAN = "ended before its script began, as when the site's Prolog fails"
SCHEDULER_LOST_HINT = (
    "`ibstack run --retries N` starts again by itself. To keep the scheduler safe, set scheduler.partition "
    "to one that does not pre-empt, or scheduler.where to here."
)
NO_LOG = "could not open its log in the run's directory"
RUNS_DIR_HINT = "set `runs_dir` to a folder that the compute nodes can write to."
PRINTED_MARK = "printed by a task: "
"""In a job's log, it leads a line that could be taken for Slurm's own."""
LOGGED_CAUSES = {
    "PREEMPTION": "PREEMPTED",
    "JOB REQUEUE": "PREEMPTED",
    "NODE FAILURE": "NODE_FAIL",
    "TIME LIMIT": "TIMEOUT",
}
"""Slurm's states, by what it writes after DUE TO in the log of a job that it ends. squeue tells only minutes later."""


def exit_words(program: str = "") -> dict[str, str]:
    """How a job script ended: by its stage, else by its status, else "other". `program` leads the runtime's own end."""
    script = "its script exited with status STATUS"
    return {
        **{str(128 + n): f"{program}died of signal {n} ({signal.strsignal(n)})" for n in range(1, 32)},
        **dict.fromkeys(("126", "127", "255"), f"failed because its container or its Python did not start: {script}"),
        "prologue": f"failed in its prologue: {script}",
        "scratch": f"failed while making its scratch folder: {script}",
        "signature": "failed because its image is no longer the file whose signature was checked",
        "oom": f"{program}ran out of memory, and was ended by {OOM_KILLER}",
        "other": f"{program}exited with status STATUS",
    }


def how_it_ended(status: int) -> str:
    """Of a process, by Python's form of its exit status."""
    return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
