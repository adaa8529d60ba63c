"""Decides when a run whose jobs are sound is over. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from ibstack.core.run.files import Ending, Exit, clients_ending
from ibstack.core.slurm.commands import QueueRow
from ibstack.core.units import format_duration

_CLOSING_SECONDS = 10
_MISSING_SECONDS = 5


class Usage(NamedTuple):
    clock: float
    time_left: float
    """Of the scheduler's job."""
    is_in_use: bool
    has_directory: bool = True
    closing_reason: str = ""
    client_exits: Sequence[Exit | None] = ()
    """Of a detached run's client jobs, as are the rows."""
    client_rows: Sequence[QueueRow] = ()
    has_published_data: bool = False


class StopConditions:
    def __init__(self, idle_timeout: int, clock: float, out_of_time: Ending):
        self._out_of_time = out_of_time
        self._idle_timeout = idle_timeout
        self._last_used = self._directory_seen = clock
        self.is_idle = False

    def ending(self, usage: Usage) -> Ending | None:
        if usage.has_directory:
            self._directory_seen = usage.clock
        if usage.is_in_use:
            self._last_used = usage.clock
        if reason := usage.closing_reason:
            return Ending.because("shutdown", "a client shut it down" if reason == "client" else reason)
        if usage.time_left < _CLOSING_SECONDS:
            return self._out_of_time
        if usage.clock - self._directory_seen > _MISSING_SECONDS:  # With it goes every way to reach or stop the run.
            return Ending.because("directory-removed", "its run directory was removed")
        if usage.client_exits:
            rows = usage.client_rows
            over = all(usage.client_exits) or (rows and all(row.ended or row.hopeless for row in rows))
            return (
                clients_ending([record.status if record else None for record in usage.client_exits]) if over else None
            )
        self.is_idle = 0 < self._idle_timeout < usage.clock - self._last_used
        if self.is_idle and not usage.has_published_data:
            return Ending.because("idle", f"it had no client for {format_duration(self._idle_timeout)} (idle_timeout)")
        return None
