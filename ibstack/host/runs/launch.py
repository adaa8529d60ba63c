"""Executes a Submission: all of its jobs are queued, or none stays."""

import errno
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from ibstack.core.errors import IbstackError, InputError, SlurmDown
from ibstack.core.files import write_text
from ibstack.core.ownership import why_untrusted
from ibstack.core.records import write_record
from ibstack.core.run.directory import FOLDERS, RunDirectory, runs_index
from ibstack.core.run.files import QueuedJobs
from ibstack.core.slurm.jobs import SCHEDULER_ID
from ibstack.core.submission import Submission
from ibstack.host.interrupts import handling_interrupts
from ibstack.host.runs import lifecycle
from ibstack.host.runs.run_files import run_files
from ibstack.host.runtime_archive import make_archive
from ibstack.host.slurm.adapter import Slurm

_DEPENDENCY = "--dependency=after:"
# Given up when the disk is full, so that the run's end can still be recorded.
_RESERVE_BYTES = 32768


def launch(submission: Submission) -> RunDirectory:
    adapter = Slurm(submission.record.spec.slurm)
    interrupted: list[int] = []
    with handling_interrupts(interrupted.append):  # They are acted on between two calls to sbatch.
        run = _create_directory(submission)
        ids: list[str] = []
        try:
            for job in submission.jobs:
                waiting = _DEPENDENCY + SCHEDULER_ID
                argv = [_DEPENDENCY + ids[0] if word.strip("'") == waiting else word for word in job.argv]
                ids.append(adapter.submit(argv))
                if interrupted:
                    raise KeyboardInterrupt
                if run.has(run.end_file):
                    break
            queued = list(zip(submission.jobs, ids, strict=False))
            arrays = tuple(replace(job.array, job_id=job_id) for job, job_id in queued if job.array)
            write_record(run.jobs_file, QueuedJobs(ids[0], arrays))
        except BaseException as error:
            # Ctrl-C also reaches an ssh, whose sbatch may go on.
            unsure = isinstance(error, SlurmDown) or bool(interrupted and isinstance(error, IbstackError))
            withdrawn = _cancel_submission(run, certain=not unsure)
            if not withdrawn and ids:
                raise IbstackError(
                    f"run {run.name} was not submitted in full, and its queued jobs could not be cancelled.",
                    f"they end as soon as they start. When `sinfo` works, `ibstack stop {run.name}` cancels them.",
                    excerpt=getattr(error, "message", ""),
                ) from error
            if interrupted:
                raise KeyboardInterrupt from None
            if type(error) is IbstackError:
                hint = "nothing was left queued. `ibstack submit --dry-run` shows the commands."
                raise InputError(error.message, hint) from error
            raise
        if ending := run.ending():  # A `stop` could not cancel what sbatch had yet to queue.
            lifecycle.cancel_all(run)
            raise run.error_for(
                replace(ending, reason=f"{ending.reason.rstrip('.')}, before all of its jobs were queued")
            )
    return run


def _create_directory(submission: Submission) -> RunDirectory:
    path, link = submission.draft.path, runs_index().resolve() / submission.record.name
    for taken in dict.fromkeys([path, link]):
        if os.path.lexists(taken):
            with suppress(FileNotFoundError):  # Another submission has moved it.
                _archive_old_run(RunDirectory(taken.resolve()))
                if taken.is_symlink():
                    taken.unlink()
    partial = path.with_name(f".{path.name}.{submission.record.token}")
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        partial.mkdir(mode=0o700, parents=True)
        for folder in FOLDERS:
            (partial / folder).mkdir()
        for name, text in run_files(submission).items():
            write_text(partial / name, text)
        RunDirectory(partial).runtime_file.write_bytes(make_archive())
        write_text(RunDirectory(partial).reserve_file, os.urandom(_RESERVE_BYTES // 2).hex())
        partial = partial.rename(path)
        if link != path:
            link.symlink_to(path)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY) and (path.exists() or link.exists()):
            raise InputError(f"another run has just taken the name {path.name}.", "choose another --name.") from error
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "remove old runs and their logs with `ibstack status --prune 30d`" if is_full else "check that path"
        raise IbstackError(
            f"cannot create the run directory {path}: {error.strerror}.", f"{remedy}, or set runs_dir."
        ) from error
    return RunDirectory(path)


def _archive_old_run(old: RunDirectory) -> None:
    """A name can be used again. The ended run keeps its logs, under that name and its date."""
    if not old.path.exists():
        return
    if why_untrusted(old.path) or not old.is_run():
        raise InputError(f"{old.path} exists, and is not a run of yours.", "choose another --name or runs_dir.")
    old.require_own()
    if not lifecycle.is_over(old):
        raise InputError(
            f"run {old.name} is still live.", f"end it with `ibstack stop {old.name}`, or choose another --name."
        )
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(old.record.created))
    kept = old.path.rename(old.path.with_name(f"{old.name}.{stamp}"))
    if kept.parent != runs_index().resolve():
        (runs_index() / kept.name).symlink_to(kept)


def _cancel_submission(run: RunDirectory, *, certain: bool) -> bool:
    """Unless it is certain that no job is left, the directory stays, so that a later command can cancel it."""
    run.end(lifecycle.NOT_SUBMITTED)
    try:
        lifecycle.cancel_all(run)
    except IbstackError:
        return False
    if certain:
        lifecycle.remove(run)
    return True
