"""Waits for a run by its files, which is all that a client in a container has."""

import time
from collections.abc import Callable

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunState
from ibstack.core.units import format_duration


def wait_for_state(
    run: RunDirectory, timeout: float | None, *, ready: bool, meanwhile: Callable[[], object] = lambda: None
) -> RunState:
    """Until the scheduler is up, or the workers are `ready` too."""
    start = time.monotonic()
    while True:
        run.raise_if_ended()
        state = run.state()
        if state and run.is_stale(state):
            raise IbstackError(
                f"the scheduler of run {run.name} has been silent for {format_duration(time.time() - state.time)}.",
                "`ibstack status` says what became of it.",
                run.logs / "scheduler.log",
            )
        if state and (state.ready or not ready):
            return state
        meanwhile()
        run.keep_from_idling()
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            stage = f"{state.workers} of {state.expected} workers are up" if state else "its scheduler has not started"
            raise IbstackError(
                f"run {run.name} is not ready after {format_duration(timeout)}: {stage}.",
                "`ibstack status` says why. Allow more time with connect(timeout=...).",
            )
        time.sleep(min(0.05 + waited / 50, 2))
