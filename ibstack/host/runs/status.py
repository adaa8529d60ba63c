"""What a run is doing, from its files and squeue alone: some sites close the compute network to login nodes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import natural_order
from ibstack.core.run.directory import STATE_INTERVAL, RunDirectory, all_runs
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
    gpu_workers: list[dict[str, Any]]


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def current_status(run: RunDirectory) -> Status:
    return status_of(run, lifecycle.ask(run) if lifecycle.adapter_for(run).is_installed else [])


def status_of(run: RunDirectory, answer: lifecycle.Answer) -> Status:
    """`answer` is Slurm's list of the run's jobs, or why there is none."""
    record, ending = run.record, run.ending()
    rows, notes = ([], [answer.message]) if isinstance(answer, IbstackError) else (answer, [])
    last = run.state()
    state = {} if ending else last
    nodes = sorted(state.get("nodes", ()), key=lambda node: natural_order(node["node"]))
    silence = time.time() - state.get("time", time.time())
    if silence > 3 * STATE_INTERVAL:
        notes.append(f"The scheduler last reported {format_duration(silence)} ago.")
    if not ending and run.disk_is_full():
        notes.append("The run directory's disk is full: the logs and this status cannot be kept up to date.")
    expected = state.get("expected", sum(group.workers for group in record.groups))
    word, reason = (ending.state, ending.reason) if ending else _progress(run, state, rows, expected)
    if ending and ending.hint:
        notes.append(ending.hint[0].upper() + ending.hint[1:])
    return Status(
        name=run.name,
        state=word,
        reason=reason,
        workers=state.get("workers", 0),
        expected_workers=expected,
        clients=state.get("clients", 0),
        protocol=record.spec.protocol,
        address=state.get("address"),
        time_left=max(round(state["ends_at"] - time.time()), 0) if state else None,
        nodes=[_node_status(node) for node in nodes],
        notes=list(
            dict.fromkeys([*last.get("notes", ()), *(note for node in nodes for note in node["notes"]), *notes])
        ),
        image=record.image,
        directory=str(run.path),
        created=record.created,
    )


def _node_status(report: dict[str, Any]) -> NodeStatus:
    return NodeStatus(**{name: report.get(name, []) for name in NodeStatus.__dataclass_fields__})


def _progress(run: RunDirectory, state: dict[str, Any], rows: Sequence[QueueRow], expected: int) -> tuple[str, str]:
    scheduler = [row for row in rows if row.name == run.record.job_name("scheduler")]
    workers = [row for row in rows if row.name == run.record.job_name("workers") and not row.ended]
    pending = [row for row in workers if row.pending]
    if not state:
        if scheduler and not scheduler[0].pending:
            return "starting", "the scheduler is starting"
        if scheduler:
            return "pending", _waiting("the scheduler's job is", scheduler)
        return "pending", "the scheduler has not started" if run.jobs_file.exists() else "its jobs are being queued"
    subject = f"{plural(len(pending), 'worker job')} {'is' if len(pending) == 1 else 'are'}"
    reason = _waiting(subject, pending) if pending else ""
    if state["ready"]:
        return "running", reason if state["workers"] < expected else ""
    if pending and len(pending) == len(workers) and not state["nodes"]:
        return "pending", reason
    return "starting", reason or "the workers are starting"


def _waiting(subject: str, rows: Sequence[QueueRow]) -> str:
    estimate = max((row.start for row in rows), default="").replace("T", " ")
    # Only the first in line is told the real reason; those behind it wait for Priority.
    first = min(rows, key=lambda row: row.reason in ("Priority", "None"))
    return f"{subject} pending: {first.why()}; " + (
        f"Slurm expects a start at {estimate}" if estimate else "Slurm has no estimate yet"
    )


def all_statuses() -> list[Status]:
    answers = lifecycle.sweep()
    statuses = []
    for run in all_runs():
        with suppress(IbstackError):  # one damaged run must not hide the others
            statuses.append(status_of(run, answers.get(run.path, [])))
    return statuses
