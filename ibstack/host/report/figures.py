"""The report's fields. `ibstack report --json` prints them, with null for what is not known."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import QueuedJobs
from ibstack.core.run.history import SAVE_SECONDS, Death, FailedTask, Held, History, SlowNode, TaskKind
from ibstack.core.slurm.site import Site
from ibstack.host.report.advice import Advice, advise, pools_of
from ibstack.host.runs.lifecycle import Answer
from ibstack.host.runs.scripts import script_of
from ibstack.host.runs.status import status_of

_FIRST_UNQUEUED_ID = 4_000_000_000


@dataclass(frozen=True)
class PoolReport:
    name: str
    workers: int
    """The most that it had at once."""
    threads: int
    worker_memory_limit: int
    peak_worker_memory: int | None
    core_seconds_held: float
    core_seconds_used: float
    gpu_seconds_held: float
    bytes_spilled: int
    death_count: int


@dataclass(frozen=True)
class Report:
    name: str
    state: str
    reason: str
    reason_code: str
    cluster: str
    version: str
    jobs: list[str]
    created: float
    seconds: float
    queued_seconds: float
    starting_seconds: float | None
    working_seconds: float | None
    worker_memory_limit: int
    attempt: int = 1
    """Which of the attempts of `run --retries` this is."""
    core_seconds_held: float | None = None
    core_seconds_used: float | None = None
    gpu_seconds_held: float | None = None
    peak_worker_memory: int | None = None
    peak_scheduler_memory: int | None = None
    scheduler_memory_limit: int | None = None
    bytes_spilled: int | None = None
    bytes_moved: dict[str, int] | None = None
    death_count: int | None = None
    deaths: list[Death] | None = None
    task_kinds: list[TaskKind] | None = None
    slow_node: SlowNode | None = None
    finished_task_count: int | None = None
    failed_task_count: int | None = None
    unfinished_task_count: int | None = None
    failed_tasks: list[FailedTask] | None = None
    pools: list[PoolReport] | None = None
    known_until: float | None = None
    """When the scheduler last wrote its figures down."""
    is_complete: bool | None = None
    """Whether that was as the run ended."""
    advice: tuple[Advice, ...] = ()


def read_history(run: RunDirectory) -> History | None:
    return read_record(run.history_file, History)


def _job_began(run: RunDirectory, *roles: str) -> float | None:
    """For a job that failed before it could tell the scheduler."""
    for role in roles:
        with suppress(OSError):
            return (run.path / f"{role}-began").stat().st_mtime
    return None


def _held(held: Held, unrecorded: float) -> dict[str, Any]:
    return {
        "core_seconds_held": round(held.core_seconds_held + held.cores_held * unrecorded, 1),
        "gpu_seconds_held": round(held.gpu_seconds_held + held.gpus_held * unrecorded, 1),
    }


def report_of(run: RunDirectory, answer: Answer) -> Report:
    record, status, state, ending = run.record, status_of(run, answer), run.state(), run.ending()
    history, queued = read_history(run), read_record(run.jobs_file, QueuedJobs)
    end = (ending.time or run.end_file.stat().st_mtime) if ending else time.time()
    if last_sign := max(state.time if state else 0, history.time if history else 0):
        # A killed run is found to be over only later. One that is stopped still takes a moment to close.
        end = max(end, last_sign) if end - last_sign < 2 * SAVE_SECONDS or not ending else last_sign
    starts = [history.first_job_started] if history else [node.job_started for node in state.nodes] if state else []
    ready = state.ready_at if state else 0
    began = _job_began(run, "workers", "scheduler") if ending and not state else _job_began(run, "workers")
    started = min(filter(None, [*starts, began]), default=min(ready, state.started) if state and ready else end)
    end = max(end, started + 0.1) if began else end  # A job script dates the end in whole seconds.
    ready = ready and max(ready, started)
    ids = [queued.scheduler, *(array.job_id for array in queued.arrays)] if queued else []
    report = Report(
        name=run.name,
        state=status.state,
        reason=status.reason,
        reason_code=status.reason_code,
        cluster=status.cluster,
        version=status.version,
        jobs=[job for job in dict.fromkeys(ids + (history.jobs if history else [])) if int(job) < _FIRST_UNQUEUED_ID],
        created=record.created,
        seconds=round(end - record.created, 1),
        queued_seconds=round(max(started - record.created, 0), 1),
        starting_seconds=round((ready or end) - started, 1) if started < end else None,
        working_seconds=round(max(end - ready, 0), 1) if ready else None,
        worker_memory_limit=max(group.memory_per_worker for group in record.groups),
        attempt=script.retry + 1 if (script := script_of(run)) else 1,
    )
    if not history:
        return report
    unrecorded = min(max(end - history.time, 0), 2 * SAVE_SECONDS)
    pools = [
        PoolReport(
            name=group.name,
            workers=used.most_workers,
            threads=group.threads,
            worker_memory_limit=group.memory_per_worker,
            peak_worker_memory=used.peak_worker_memory or None,
            core_seconds_used=round(used.core_seconds_used, 1),
            bytes_spilled=used.bytes_spilled,
            death_count=used.death_count,
            **_held(used, unrecorded),
        )
        for group, used in pools_of(record, history)
    ]
    site = read_record(run.site_file, Site)
    return replace(
        report,
        **_held(history, unrecorded),
        core_seconds_used=round(history.core_seconds_used, 1),
        peak_worker_memory=history.peak_worker_memory or None,
        peak_scheduler_memory=history.peak_scheduler_memory or None,
        scheduler_memory_limit=history.scheduler_memory,
        bytes_spilled=history.bytes_spilled,
        bytes_moved=history.bytes_moved,
        death_count=history.death_count,
        deaths=sorted(history.deaths, key=lambda death: death.time),
        task_kinds=history.task_kinds,
        slow_node=history.slow_node,
        finished_task_count=history.task_count,
        failed_task_count=history.failed_task_count,
        unfinished_task_count=history.unfinished_task_count,
        failed_tasks=None if history.failed_task_count is None else history.failed_tasks,
        pools=pools if history.pools else None,
        known_until=history.time,
        is_complete=history.is_final,
        advice=tuple(advise(record, history, state, report.working_seconds or 0, ending, site)),
    )
