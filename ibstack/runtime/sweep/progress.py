"""A sweep's progress on stderr: a bar in a terminal or a notebook, and ever rarer lines in a log."""

import sys
import time
from collections import deque

from ibstack.core.units import format_duration

_WIDTH, _QUIET_SECONDS, _REDRAW_SECONDS, _RAREST_SECONDS = 20, 1, 0.25, 300


class Progress:
    def __init__(self, name: str):
        self._name, self._start = name, time.monotonic()
        self._redraws = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        self._due, self._shown = self._start + _QUIET_SECONDS, ""
        self._marks = deque([(self._start, 0)])
        """Times, and the inputs computed by then, over the later half of the sweep."""

    def update(self, done: int, total: int | None, kept: int, failed: int, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if now < self._due and not (is_last and (self._shown or kept)):
            return
        elapsed = now - self._start
        self._due = now + (_REDRAW_SECONDS if self._redraws else min(max(elapsed, 2), _RAREST_SECONDS))
        if total:
            filled = _WIDTH * done // total
            parts = [f"[{'#' * filled}{'.' * (_WIDTH - filled)}] {done:,} of {total:,}"]
        else:
            parts = [f"{done:,} done"]
        parts += [f"{count:,} {what}" for count, what in ((kept, "from earlier"), (failed, "failed")) if count]
        rate = self._rate(now, done - kept)
        if is_last:
            parts.append(f"in {format_duration(elapsed)}")
        elif elapsed < 2 * _QUIET_SECONDS:  # The batches are still growing.
            pass
        elif total and rate:
            parts.append(f"{format_duration((total - done) / rate)} left")
        elif rate:
            parts.append(f"{rate:,.1f} a second")
        line = f"{self._name}: {', '.join(parts)}"
        if self._redraws:
            print(f"\r{line.ljust(len(self._shown))}", end="\n" if is_last else "", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
        self._shown = line

    def _rate(self, now: float, computed: int) -> float:
        marks, half = self._marks, (now - self._start) / 2
        if now - marks[-1][0] > half / 50:
            marks.append((now, computed))
        while len(marks) > 1 and marks[1][0] <= now - half:
            marks.popleft()
        return (computed - marks[0][1]) / max(now - marks[0][0], 1e-9)
