"""The files that a new run directory starts with."""

import json
import os
import shlex
from collections.abc import Sequence

from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.planning.submission import Job, Submission
from ibstack.core.records import encode
from ibstack.core.run.files import Variables
from ibstack.core.run.reasons import ALLOCATION_ENDED, LOGGED_CAUSES, exit_words
from ibstack.core.slurm.commands import slurm_command
from ibstack.core.slurm.jobs import SCHEDULER_ID
from ibstack.core.variables import FROM_JOB_INTO_SLURM, SLURM_NEEDS
from ibstack.host.assets import asset

_SCRIPTS = (
    "common.sh",
    "devices.sh",
    "folders.sh",
    "hints.sh",
    "unqueued.sh",
    "scheduler.sbatch",
    "workers.sbatch",
    "client.sbatch",
)
_KILLED = {
    "137": "was killed (signal 9); if it ran out of memory, raise scheduler.memory",
    "oom": f"{exit_words()['oom']}; raise scheduler.memory",
}
# The state, the code and the reason.
_CANCELLED_SCHEDULER = {
    "PREEMPTED": "failed scheduler-failed the scheduler's job on HOST was pre-empted",
    "NODE_FAIL": "failed scheduler-failed the scheduler's job lost its node, HOST",
    "TIMEOUT": "stopped time-limit the scheduler's job reached its time limit",
    "CANCELLED": "stopped cancelled the scheduler's job was cancelled",
}
_BashValue = str | int | bool | list[str] | dict[str, str]


def run_files(submission: Submission) -> dict[str, str]:
    files = {f"slurm/{name}": (asset("slurm") / name).read_text() for name in _SCRIPTS}
    files["slurm/settings.sh"] = "".join(_assignment(*pair) + "\n" for pair in _script_settings(submission).items())
    files["slurm/prologue.sh"] = submission.record.spec.prologue + "\n"
    files["slurm/submit.sh"] = _replay_script(submission.jobs)
    files["run.json"] = json.dumps(encode(submission.record), indent=1) + "\n"
    if submission.origin.variables != Variables():
        files["variables.json"] = json.dumps(encode(submission.origin.variables))
    # The first release's scheduler does not plan, and so gets no facts.
    if submission.manifest.setting_keys and not submission.site.allocation:
        files["site.json"] = json.dumps(encode(submission.site)) + "\n"
    return files


def _script_settings(submission: Submission) -> dict[str, _BashValue]:
    """The names are those of slurm/settings.example.sh."""
    record, spec, settings = submission.record, submission.record.spec, submission.record.spec.slurm

    def of(role: str, program: Sequence[str], *options: str) -> list[str]:
        names = ",".join(map(record.job_name, role.split()))
        return slurm_command(program, [f"--user={record.user}", f"--name={names}", *options])

    causes = LOGGED_CAUSES | {"other": "CANCELLED"}
    endings = _CANCELLED_SCHEDULER | ({"CANCELLED": f"stopped cancelled {ALLOCATION_ENDED}"} if spec.here else {})
    listing = (settings.queue_command, "--noheader", "--format=%F")
    unqueued = _unqueued_settings(submission) if spec.has_unqueued_jobs else {}
    return {
        "workdir": record.workdir,
        "image": record.image,
        "python": IMAGE_PYTHON,
        "scratch_root": os.path.expanduser(spec.scratch),
        "grace": spec.scheduler.grace,
        "startup_timeout": spec.startup_timeout,
        "contain": spec.contain,
        "copy_image": spec.copy_image,
        "gpu_image": submission.manifest.flavour != "cpu",
        "container": [*submission.origin.container, "--pwd", record.workdir],
        "list_scheduler": of("scheduler", *listing, "--states=PENDING,RUNNING,SUSPENDED,CONFIGURING"),
        "list_workers": of("workers", *listing, "--states=RUNNING"),
        "list_waiting": of("workers clients", *listing, "--states=PENDING"),
        "release": slurm_command(settings.control_command, ["update"]),
        "cancel_pending_workers": of("workers", settings.cancel_command, "--state=PENDING"),
        "cancel_workers": of("workers", settings.cancel_command),
        "cancel_clients": of("clients", settings.cancel_command),
        "cancel_scheduler": of("scheduler", settings.cancel_command),
        "not_for_slurm": FROM_JOB_INTO_SLURM,
        "slurm_needs": SLURM_NEEDS,
        "exit_words": exit_words() | _KILLED,
        "cancel_endings": {cause: endings[state] for cause, state in causes.items()},
        "folder_query": list(submission.origin.folder_query),
        **unqueued,
    }


def _unqueued_settings(submission: Submission) -> dict[str, _BashValue]:
    record, allocation, real = submission.record, submission.site.allocation, submission.resources.spec.slurm
    commands = {"sbatch": real.submit_command, "squeue": real.queue_command, "scancel": real.cancel_command}
    return {
        "allocation": allocation.job_id if allocation else "",
        "allocation_hosts": list(record.room),
        "allocation_room": list(map(str, record.room.values())),
        "scheduler_is_here": record.spec.scheduler.where == "here",
        "deadline": int(record.created) + record.scheduler_time,
        "real_commands": {verb: shlex.join(command) for verb, command in commands.items()},
    }


def _assignment(name: str, value: _BashValue) -> str:
    if isinstance(value, dict):
        return f"declare -A {name}=({' '.join(f'[{shlex.quote(k)}]={shlex.quote(v)}' for k, v in value.items())})"
    if isinstance(value, list):
        return f"{name}=({shlex.join(value)})"
    return f"{name}={str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))}"


def _replay_script(queued: Sequence[Job]) -> str:
    first, *rest = (shlex.join(job.argv) for job in queued)
    lines = ["#!/bin/bash", "# The commands that queued this run.", f"scheduler=$({first})"]
    return (
        "\n".join(lines + [line.replace(f"=after:{SCHEDULER_ID}", "=after:'\"${scheduler%;*}\"'", 1) for line in rest])
        + "\n"
    )
