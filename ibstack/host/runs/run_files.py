"""The files that a new run directory starts with, beside its runtime."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ibstack.core.backends.selection import backend_of
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import ROLES, Variables
from ibstack.core.run.reasons import LOGGED_CAUSES, PRINTED_MARK, exit_words
from ibstack.core.slurm.commands import slurm_command
from ibstack.core.slurm.jobs import SCHEDULER_ID, chdir_option
from ibstack.core.submission import Job, Submission
from ibstack.core.variables import SLURM_NEEDS, THREAD_COUNTS, Owner, pattern_of
from ibstack.host.assets import asset
from ibstack.host.container.roles import container_for
from ibstack.host.runs.certificate import new_certificate
from ibstack.host.shell import BashValue, assignments

_SCRIPTS = (
    "common.sh",
    "container.sh",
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
}


def run_files(submission: Submission) -> dict[str, str]:
    record, draft = submission.record, submission.draft
    container = container_for(
        record, draft.path, RunDirectory(draft.path).runtime_file, Path(record.workdir), draft.client
    )
    values = {**asdict(container), **_job_values(submission), **_commands(submission), **_unqueued_values(submission)}

    files = {f"slurm/{name}": (asset("slurm") / name).read_text() for name in _SCRIPTS}
    files["slurm/settings.sh"] = assignments(values)
    files["slurm/prologue.sh"] = record.spec.prologue + "\n"
    files["slurm/submit.sh"] = _replay_script(submission.jobs)
    files["run.json"] = json.dumps(encode(record), indent=1) + "\n"
    files[RunDirectory(draft.path).key_file.name] = new_certificate()
    if draft.variables != Variables():
        files["variables.json"] = json.dumps(encode(draft.variables))
    if not submission.site.allocation:
        files["site.json"] = json.dumps(encode(submission.site)) + "\n"
    return files


def _job_values(submission: Submission) -> dict[str, BashValue]:
    """Here and below, the names are those of slurm/settings.example.sh."""
    record, path, spec = submission.record, submission.draft.path, submission.record.spec
    cancelled = backend_of(record, path, "workers").cancel_reason or "the scheduler's job was cancelled"
    endings = {cause: _CANCELLED_SCHEDULER[state] for cause, state in LOGGED_CAUSES.items()}
    return {
        "scratch_root": os.path.expanduser(spec.scratch),
        "grace": spec.scheduler.grace,
        "startup_timeout": spec.startup_timeout,
        # Only a private copy cannot change after its hash was checked.
        "copy_image": (spec.copy_image and spec.has_image and os.path.isfile(record.image))
        or bool(record.image_sha256),
        "workers_folder": os.path.join(record.workdir, chdir_option(spec.slurm.options)),
        "printed_mark": PRINTED_MARK,
        "scheduler_is_on_a_node": backend_of(record, path, "scheduler").is_on_a_node,
        "not_for_slurm": pattern_of(Owner.RUN, Owner.SLURM),
        "slurm_needs": "|".join(SLURM_NEEDS),
        "thread_counts": THREAD_COUNTS,
        "exit_words": exit_words() | _KILLED,
        "cancel_endings": endings | {"other": f"stopped cancelled {cancelled}"},
    }


def _commands(submission: Submission) -> dict[str, BashValue]:
    record = submission.record
    backends = {role: backend_of(record, submission.draft.path, role) for role in ROLES}
    starts = {job.role: job.argv for job in submission.jobs}
    return {
        "submit_scheduler": starts["scheduler"],
        "submit_clients": starts.get("clients", []),
        **{f"cancel_{role}": backends[role].cancel_command(record.job_name(role)) for role in ROLES},
        "cancel_retry": backends["clients"].cancel_command(record.job_name("retry")),
        "cancel_pending_workers": backends["workers"].cancel_waiting_command(record.job_name("workers")),
        "list_scheduler": backends["scheduler"].list_command([record.job_name("scheduler")]),
        "list_workers": backends["workers"].list_command([record.job_name("workers")]),
        # Only a scheduler in the queue has jobs that depend on it.
        "list_waiting": backends["scheduler"].list_waiting_command(record.job_names[1:]),
        "release": slurm_command(record.spec.slurm.control_command, ["update"]),
    }


def _unqueued_values(submission: Submission) -> dict[str, BashValue]:
    record, allocation = submission.record, submission.site.allocation
    return {
        "allocation": allocation.job_id if allocation else "",
        "allocation_hosts": list(record.room),
        "allocation_room": list(map(str, record.room.values())),
        "deadline": int(allocation.read_at if allocation else record.created) + record.scheduler_time,
        "cancel_step": record.spec.slurm.cancel_command,
    }


def _replay_script(queued: Sequence[Job]) -> str:
    first, *rest = (shlex.join(job.argv) for job in queued)
    lines = ["#!/bin/bash", "# The commands that queued this run.", f"scheduler=$({first})"]
    lines += [line.replace(f"=after:{SCHEDULER_ID}", "=after:'\"${scheduler%;*}\"'", 1) for line in rest]
    return "\n".join(lines) + "\n"
