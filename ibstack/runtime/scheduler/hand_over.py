"""Decides when workers that are to leave try to hand over their data. No I/O."""

from dataclasses import dataclass
from typing import NamedTuple

LAST_SECONDS = 4
_SLOWEST_RETRY = 15


class Leavers(NamedTuple):
    hold_data: bool
    have_tasks: bool
    have_taker: bool
    """Some other worker is running."""


@dataclass
class HandOver:
    """A worker whose data has no taker works on, and tries again, until its job's last seconds."""

    is_expiring: bool
    """Tasks too then keep a worker that has nobody to relieve it."""
    _pause: float = 1
    _retry_at: float = 0

    def should_try(self, leavers: Leavers, now: float) -> bool:
        needs_taker = leavers.hold_data or (self.is_expiring and leavers.have_tasks)
        return not needs_taker or (now >= self._retry_at and leavers.have_taker)

    def has_tried(self, now: float) -> None:
        self._pause = min(2 * self._pause, _SLOWEST_RETRY)
        self._retry_at = now + self._pause
