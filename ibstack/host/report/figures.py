"""The report's fields. `ibstack report --json` prints them, with null for what is not known."""

import time
from dataclasses import dataclass, replace

from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import QueuedJobs
from ibstack.core.run.history import SAVE_SECONDS, Death, History, SlowNode, TaskKind
from ibstack.host.report.advice import Advice, advise
from ibstack.host.runs.lifecycle import Answer
from ibstack.host.runs.status import status_of

_FIRST_UNQUEUED_ID = 4_000_000_000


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
    advice: tuple[Advice, ...] = ()


def read_history(run: RunDirectory) -> History | None:
    return read_record(run.history_file, History)


def report_of(run: RunDirectory, answer: Answer) -> Report:
    record, status, state, ending = run.record, status_of(run, answer), run.state(), run.ending()
    history, queued = read_history(run), read_record(run.jobs_file, QueuedJobs)
    end = (ending.time or run.end_file.stat().st_mtime) if ending else time.time()
    if last_sign := max(state.time if state else 0, history.time if history else 0):
        # A killed run is found to be over only later. One that is stopped still takes a moment to close.
        end = max(end, last_sign) if end - last_sign < 2 * SAVE_SECONDS or not ending else last_sign
    starts = [history.first_job_started] if history else [node.job_started for node in state.nodes] if state else []
    ready = state.ready_at if state else 0
    started = min(filter(None, starts), default=min(ready, state.started) if state and ready else end)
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
    )
    if not history:
        return report
    unrecorded = min(max(end - history.time, 0), 2 * SAVE_SECONDS)
    return replace(
        report,
        core_seconds_held=round(history.core_seconds_held + history.cores_held * unrecorded, 1),
        core_seconds_used=round(history.core_seconds_used, 1),
        gpu_seconds_held=round(history.gpu_seconds_held + history.gpus_held * unrecorded, 1),
        peak_worker_memory=history.peak_worker_memory or None,
        peak_scheduler_memory=history.peak_scheduler_memory or None,
        scheduler_memory_limit=history.scheduler_memory,
        bytes_spilled=history.bytes_spilled,
        bytes_moved=history.bytes_moved,
        death_count=history.death_count,
        deaths=sorted(history.deaths, key=lambda death: death.time),
        task_kinds=history.task_kinds,
        slow_node=history.slow_node,
        advice=tuple(advise(record, history, state, report.working_seconds or 0)),
    )
