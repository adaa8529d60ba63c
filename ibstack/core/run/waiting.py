"""Waits for a run by its files alone, as a client in a container has to."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.units import format_duration


def wait_for_state(
    run: RunDirectory, timeout: float | None, satisfied: Callable[[dict[str, Any]], bool]
) -> dict[str, Any]:
    start = time.monotonic()
    while True:
        if ending := run.ending():
            raise run.error_for(ending)
        state = run.state()
        if run.is_stale(state):
            raise IbstackError(
                f"the scheduler of run {run.name} has been silent for {format_duration(time.time() - state['time'])}.",
                "`ibstack status` says what became of it.",
                run.logs / "scheduler.log",
            )
        if state and satisfied(state):
            return state
        run.mark_awaited()
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            stage = (
                f"{state['workers']} of {state['expected']} workers are up"
                if state
                else "its scheduler has not started"
            )
            raise IbstackError(
                f"run {run.name} is not ready after {format_duration(timeout)}: {stage}.",
                "`ibstack status` says why. Allow more time with connect(timeout=...).",
            )
        time.sleep(min(0.1 + waited / 50, 2))
