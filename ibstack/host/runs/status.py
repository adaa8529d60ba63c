"""What a run is doing, from its files and squeue alone: some sites close the compute network to login nodes."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ibstack.core.errors import IbstackError, OtherCluster
from ibstack.core.fabric.ports import natural_order
from ibstack.core.records import decode, encode
from ibstack.core.run.directory import STATE_INTERVAL, RunDirectory, all_runs
from ibstack.core.run.files import GpuWorker, PoolState, RunState
from ibstack.core.run.reasons import EndCode, LiveCode
from ibstack.core.slurm.commands import QueueRow
from ibstack.core.units import format_duration, plural
from ibstack.host.runs import lifecycle


@dataclass(frozen=True)
class NodeStatus:
    node: str
    host: str
    group: str
    address: str
    interface: str
    transport: str
    rdma_devices: list[str]
    workers: int
    restarts: int
    gpu_workers: list[GpuWorker]


@dataclass(frozen=True)
class Status:
    """A run at one moment. `ibstack status --json` prints these fields."""

    name: str
    state: str
    """pending, starting, running, stopped or failed."""
    reason: str
    workers: int
    """Connected now."""
    expected_workers: int
    clients: int
    protocol: str
    address: str | None
    time_left: int | None
    """Seconds."""
    nodes: list[NodeStatus]
    notes: list[str]
    image: str
    directory: str
    created: float
    reason_code: LiveCode | EndCode = ""
    """The kind of `reason`, for programs."""
    cluster: str = ""
    version: str = ""
    """Of the ibstack that the run carries."""
    shuffle: str = ""
    """The one in force: node or dask."""
    pools: list[PoolState] = field(default_factory=list)
    """Each kind of worker, with its `name`, `workers` and `expected_workers`."""

    def to_json(self) -> dict[str, Any]:
        """The fields as plain dicts and lists."""
        return asdict(self)


def current_status(run: RunDirectory) -> Status:
    return status_of(run, lifecycle.ask(run) if lifecycle.adapter_for(run).is_installed else [])


def status_of(run: RunDirectory, answer: lifecycle.Answer) -> Status:
    """`answer` is Slurm's list of the run's jobs, or why there is none."""
    record, ending = run.record, run.ending()
    rows, notes = ([], [answer.message]) if isinstance(answer, IbstackError) else (answer, [])
    last = run.state()
    state = None if ending else last
    nodes = sorted(state.nodes if state else (), key=lambda node: natural_order(node.node))
    if state and (silence := time.time() - state.time) > 3 * STATE_INTERVAL:
        busy = " It is busy, as with a very large graph." if run.is_busy() else ""
        notes.append(f"The scheduler last reported {format_duration(silence)} ago.{busy}")
    reasons = Counter(worker.get("why_host_memory") for node in nodes for worker in node.gpu_workers)
    for why, count in reasons.items():
        if why and record.spec.uses_ucx:
            notes.append(f"The GPU data of {plural(count, 'worker')} goes through host memory, because {why}.")
    if not ending and (full := run.full_disk_or_quota()):
        notes.append(f"The run directory's {full} is full: the logs and this status cannot be kept up to date.")
    word, code, reason = (ending.state, ending.reason_code, ending.reason) if ending else _progress(run, state, rows)
    if isinstance(answer, OtherCluster) and not ending:
        reason = f"it is on cluster {record.cluster}"
        notes.remove(answer.message)
    if ending and ending.hint:
        notes.append(ending.hint[0].upper() + ending.hint[1:])
    return Status(
        name=run.name,
        state=word,
        reason=reason,
        workers=state.workers if state else 0,
        expected_workers=last.expected
        if last and (state or last.expected)
        else sum(group.workers for group in record.groups),
        clients=state.clients if state else 0,
        protocol=record.spec.protocol,
        address=state.address if state else None,
        time_left=max(round(state.ends_at - time.time()), 0) if state else None,
        nodes=_by_host(decode(NodeStatus, encode(node)) for node in nodes),
        notes=list(
            dict.fromkeys([*(last.notes if last else ()), *(note for node in nodes for note in node.notes), *notes])
        ),
        image=record.image,
        directory=str(run.path),
        created=record.created,
        reason_code=code,
        cluster=record.cluster,
        version=record.versions.get("ibstack", ""),
        pools=list(state.pools) if state else [PoolState(group.name, 0, group.workers) for group in record.groups],
        shuffle=last.shuffle if last else record.spec.shuffle,
    )


def _by_host(jobs: Iterable[NodeStatus]) -> list[NodeStatus]:
    """Jobs that fill only part of a node may share it."""
    hosts: dict[str, NodeStatus] = {}
    for job in jobs:
        if (first := hosts.setdefault(job.host, job)) is not job:
            sums = {name: getattr(first, name) + getattr(job, name) for name in ("workers", "restarts", "gpu_workers")}
            hosts[job.host] = replace(first, **sums)
    return list(hosts.values())


def _progress(run: RunDirectory, state: RunState | None, rows: Sequence[QueueRow]) -> tuple[str, LiveCode, str]:
    scheduler = lifecycle.scheduler_row(run, rows)
    workers = [row for row in rows if row.name == run.record.job_name("workers") and not row.ended]
    pending = [row for row in workers if row.pending]
    if not state:
        if scheduler and not scheduler.pending:
            return "starting", "starting", "the scheduler is starting"
        if scheduler:
            return "pending", "queued", _waiting("the scheduler's job is", [scheduler])
        if run.jobs_file.exists():
            return "pending", "queued", "the scheduler has not started"
        return "pending", "submitting", "its jobs are being queued"
    word = "running" if state.ready else "pending" if pending and pending == workers and not state.nodes else "starting"
    if pending and (not state.ready or state.workers < state.expected):
        subject = f"{plural(len(pending), 'worker job')} {'is' if len(pending) == 1 else 'are'}"
        return word, "queued", _waiting(subject, pending)
    if not state.ready:
        return word, "starting", "the workers are starting"
    retiring: LiveCode = "retirement-stuck" if state.retirement_is_stuck else "retiring"
    return word, retiring if state.workers > state.expected else "", ""


def _waiting(subject: str, rows: Sequence[QueueRow]) -> str:
    estimate = max((row.start for row in rows), default="").replace("T", " ")
    # Only the first in line is told the real reason; those behind it wait for Priority.
    first = min(rows, key=lambda row: row.reason in ("Priority", "None"))
    return f"{subject} pending: {first.why()}; " + (
        f"Slurm expects a start at {estimate}" if estimate else "Slurm has no estimate yet"
    )


def all_statuses() -> list[Status]:
    answers = lifecycle.cancel_leftover_jobs()
    statuses = []
    for run in all_runs():
        with suppress(IbstackError):  # one damaged run must not hide the others
            statuses.append(status_of(run, answers.get(run.path, [])))
    return statuses


def time_left_in_words(status: Status) -> str:
    """Nothing for a scheduler that is no job, and is given a year."""
    return format_duration(status.time_left) if status.time_left and status.time_left < 300 * 86400 else ""
