"""Waits for a run's workers, and says where the time went."""

import time
from collections.abc import Callable
from contextlib import suppress

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.units import format_duration, plural
from ibstack.host.runs import lifecycle
from ibstack.host.runs.status import Status, status_of


def wait_until_ready(
    run: RunDirectory,
    workers: int | None,
    timeout: float | None,
    show: Callable[[Status], None] = lambda _: None,
    *,
    exactly: bool = False,
) -> Status:
    """Until that many workers are there, or by default until the run is ready. Files are cheap, and read often."""
    start, queue = time.monotonic(), lifecycle.QueueWatch(run)
    while True:
        answer, resizing = queue.latest(), any(run.requests.glob("*.request"))
        status = status_of(run, answer)
        if ending := run.ending():
            with suppress(IbstackError):  # why it ended matters more
                lifecycle.stop(run)
            raise run.error_for(ending)
        show(status)
        expected = status.expected_workers
        wanted = min(run.record.spec.min_workers or expected, expected) if workers is None else workers
        if status.address and not resizing:
            enough = status.workers == wanted if exactly else status.workers >= wanted
            if enough and wanted <= expected and (state := run.state()):  # Others are coming for those that retire.
                enough = state.workers - state.leaving >= wanted
            if enough and (workers is not None or status.state == "running"):
                return status
            if wanted > expected and (exactly or not run.record.spec.adapt):
                raise IbstackError(
                    f"run {run.name} will have only {expected:,} of {plural(wanted, 'worker')}.",
                    f"`ibstack scale {wanted} {run.name}` asks for the rest.",
                    excerpt="\n".join(status.notes[-3:]),
                )
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            reason = f": {status.reason}" if status.reason else ""
            raise IbstackError(
                f"run {run.name} has {status.workers} of {wanted} workers after {format_duration(timeout)}{reason}.",
                f"it goes on; end it with `ibstack stop {run.name}`.",
            )
        run.keep_from_idling()
        time.sleep(min(0.05 + waited / 100, 1))


def startup_times(run: RunDirectory) -> dict[str, float]:
    """The stages of the node that was ready last, in seconds."""
    state = run.state()
    if not state or not state.nodes:
        return {}
    node = max(state.nodes, key=lambda node: node.imported)
    marks = [run.record.created, node.job_started, node.entered, node.imported, state.ready_at]
    stages = ("queue", "container" if run.record.spec.has_image else "prologue", "imports", "joining")
    return {stage: max(marks[index + 1] - marks[index], 0) for index, stage in enumerate(stages)}
