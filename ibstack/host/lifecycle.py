"""Ends runs from the login node, and sees that ended ones hold no jobs."""

from __future__ import annotations

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress

from ibstack.core.errors import IbstackError
from ibstack.core.rundir import RunDirectory, all_runs, find_run, runs_index
from ibstack.core.slurm import QueueRow
from ibstack.host.slurm import Slurm

_GRACEFUL_SECONDS = 15
_SUBMITTING_SECONDS = 300


def adapter_for(run: RunDirectory) -> Slurm:
    return Slurm(run.record.spec.slurm)


def poll(run: RunDirectory) -> list[QueueRow]:
    """The run's jobs, after which the run's files agree with Slurm."""
    if run.swept_file.exists():
        return []
    submitted = run.jobs_file.exists()
    rows = adapter_for(run).queue(run.record.user, run.record.job_names)
    reconcile(run, rows, submitted=submitted)
    return rows


def reconcile(run: RunDirectory, rows: Sequence[QueueRow], *, submitted: bool) -> None:
    """`submitted` is whether submit had finished before Slurm was asked."""
    record = run.record
    abandoned = not submitted and time.time() - record.created > _SUBMITTING_SECONDS
    scheduler = next((row for row in rows if row.name == record.job_name("scheduler")), None)
    live = [row for row in rows if not row.ended]
    if not run.ending():
        if abandoned and not run.jobs_file.exists():
            run.end("failed", "its submission did not complete")
        elif scheduler and scheduler.ended:
            before = "" if any(run.logs.iterdir()) or scheduler.nodes else " before it started"
            run.end(
                "failed",
                f"the scheduler's job {scheduler.ending()}{before}",
                log="" if before else "scheduler.log",
            )
        elif not scheduler and submitted:
            run.end("failed", "the scheduler's job has left the queue without a word", log="scheduler.log")
        elif stuck := next((row for row in live if row.hopeless and not run.state().get("ready")), None):
            run.end(
                "failed",
                f"job {stuck.job_id} can never start: {stuck.why()}",
                "change the request, and submit again.",
            )
    ending = run.ending()
    if ending and not live and (submitted or abandoned):
        with suppress(OSError):
            run.swept_file.touch()
    elif ending and live:
        # A scheduler that is still there ends the run in good order, given a moment.
        in_hand = scheduler and scheduler.state == "RUNNING" and time.time() - ending.time < _GRACEFUL_SECONDS
        if not in_hand and any(row.state != "COMPLETING" for row in live):
            cancel_all(run, adapter_for(run))


def cancel_all(run: RunDirectory, adapter: Slurm) -> None:
    # Workers first: cancelling a pending scheduler would release them.
    for role in ("workers", "clients", "scheduler"):
        adapter.cancel(run.record.user, run.record.job_name(role))


def sweep() -> None:
    """Cancel what failed runs have left in the queue. One call to squeue serves all that share their commands."""
    by_commands: dict[tuple[tuple[str, ...], str], list[RunDirectory]] = {}
    for run in all_runs():
        with suppress(IbstackError):
            if not run.swept_file.exists():
                by_commands.setdefault((run.record.spec.slurm.queue_command, run.record.user), []).append(run)
    for (_, user), runs in by_commands.items():
        with suppress(IbstackError):
            submitted = [run.jobs_file.exists() for run in runs]
            rows = adapter_for(runs[0]).queue(user, [name for run in runs for name in run.record.job_names])
            for run, done in zip(runs, submitted, strict=True):
                reconcile(run, [row for row in rows if row.name in run.record.job_names], submitted=done)


def is_over(run: RunDirectory) -> bool:
    poll(run)
    return run.swept_file.exists()


def stop(run: RunDirectory) -> None:
    """Returns when Slurm has let go of the run's jobs, or is about to."""
    if run.swept_file.exists():
        return
    adapter, record = adapter_for(run), run.record
    # The scheduler watches for this file, and closes its workers. From a container, that is all that can be done.
    run.end("stopped", "you stopped it")
    if not adapter.is_installed and run.end_file.exists():
        return
    graceful = run.end_file.exists() and run.scheduler_file.exists()
    start, cancelled = time.monotonic(), False
    while (waited := time.monotonic() - start) < 3 * _GRACEFUL_SECONDS:
        if not cancelled and (not graceful or waited > _GRACEFUL_SECONDS):
            cancel_all(run, adapter)
            cancelled = True
        time.sleep(min(0.3 + waited / 4, 3))
        rows = adapter.queue(record.user, record.job_names)
        if all(row.ended for row in rows):
            reconcile(run, rows, submitted=run.jobs_file.exists())
            return
        graceful &= any(row.name == record.job_name("scheduler") and row.state == "RUNNING" for row in rows)


def remove(run: RunDirectory) -> None:
    link = runs_index() / run.name
    if link.is_symlink():
        link.unlink()
    shutil.rmtree(run.path, ignore_errors=True)


def prune(older_than: float) -> list[str]:
    """Remove runs that ended that many seconds ago, and hold no job."""
    sweep()
    old = [run for run in all_runs() if run.swept_file.exists() and run.end_file.exists()]
    old = [run for run in old if time.time() - run.end_file.stat().st_mtime >= older_than]
    for run in old:
        remove(run)
    return [run.name for run in old]


def select_run(name: str | None) -> RunDirectory:
    """As find_run, once runs that died unnoticed no longer count as live."""
    sweep()
    return find_run(name)
