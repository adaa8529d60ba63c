"""Waits for a run's workers, and says where the time went."""

from __future__ import annotations

import time
from collections.abc import Callable

from ibstack.core.errors import IbstackError
from ibstack.core.rundir import RunDirectory
from ibstack.core.slurm import QueueRow
from ibstack.core.units import format_duration
from ibstack.host import lifecycle
from ibstack.host.slurm import SlurmDown
from ibstack.host.status import Status, status_of

_SLOWEST_POLL = 30


def wait_until_ready(
    run: RunDirectory,
    workers: int | None,
    timeout: float | None,
    show: Callable[[Status], None] = lambda _: None,
) -> Status:
    """Files are cheap, and read often. Slurm is asked less and less."""
    start = time.monotonic()
    rows: list[QueueRow] = []
    poll_at = start + 1
    can_poll = lifecycle.adapter_for(run).is_installed  # not so in a container
    while True:
        now = time.monotonic()
        if can_poll and now >= poll_at:
            try:
                rows = lifecycle.poll(run)
            except SlurmDown:
                rows = []
            poll_at = time.monotonic() + min(1 + (now - start) / 3, _SLOWEST_POLL)
        if ending := run.ending():
            if can_poll:
                lifecycle.stop(run)
            raise run.error_for(ending)
        status = status_of(run, rows)
        show(status)
        wanted = workers or min(run.record.spec.min_workers or status.expected_workers, status.expected_workers)
        if status.address and status.workers >= wanted and (workers or status.state == "running"):
            return status
        if timeout is not None and now - start > timeout:
            raise IbstackError(
                f"run {run.name} has {status.workers} of {wanted} workers after {format_duration(timeout)}: {status.reason}.",
                f"it goes on; end it with `ibstack stop {run.name}`.",
            )
        time.sleep(min(0.05 + (now - start) / 100, 1))


def startup_times(run: RunDirectory) -> dict[str, float]:
    """The stages of the node that was ready last, in seconds."""
    state = run.state()
    if not state.get("nodes"):
        return {}
    node = max(state["nodes"], key=lambda node: node["imported"])
    marks = [run.record.created, node["job_started"], node["entered"], node["imported"], state["ready_at"]]
    stages = ("queue", "container", "imports", "joining")
    return {stage: max(marks[index + 1] - marks[index], 0) for index, stage in enumerate(stages)}
