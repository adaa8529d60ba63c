"""How large a batch should be, and how many should be under way. No I/O."""

import math

MOST_INPUTS = 4096
_MOST_BYTES, _MOST_BYTES_UNDER_WAY = 4 * 2**20, 256 * 2**20
_GROWTH, _WEIGHT_OF_THE_LATEST = 64, 0.2
_LONG_SECONDS, _SHORT_SECONDS = 2, 0.1
# Client and scheduler each spend about this on a batch, and have to serve every thread.
_SECONDS_A_BATCH = 0.002
# Dask's adapt asks for the workers that would finish the scheduler's tasks in 5 s. With this much, it doubles them.
_BACKLOG_SECONDS = 10
_LEAST_UNDER_WAY = 32
_BATCHES_REMEMBERED = 256
"""For each thread."""


class Pacing:
    def __init__(self) -> None:
        self.threads = 1
        self.inputs_left: int | None = None
        self._seconds_each = self._reading_seconds_each = self._bytes_each = 0.0
        self._largest_done = 0
        self._recent_seconds = self._recent_inputs = self._slowest_batch = 0.0

    def note_batch(self, inputs: int, seconds: float, size: int) -> None:
        weight = _WEIGHT_OF_THE_LATEST if self._largest_done else 1
        self._seconds_each += weight * (seconds / inputs - self._seconds_each)
        self._bytes_each += weight * (size / inputs - self._bytes_each)
        self._largest_done = max(self._largest_done, inputs)
        self._slowest_batch = max(self._slowest_batch, seconds)
        fading = 1 - 1 / (_BATCHES_REMEMBERED * self.threads)
        self._recent_seconds = fading * self._recent_seconds + seconds
        self._recent_inputs = fading * self._recent_inputs + inputs

    def _seconds_left(self) -> float:
        """By a longer memory than a batch's size has, so that one slow input does not move it."""
        if self.inputs_left is None or not self._recent_inputs:
            return math.inf
        return self.inputs_left * self._recent_seconds / self._recent_inputs / self.threads

    def _limits(self) -> tuple[float, float]:
        shortest = max(_SHORT_SECONDS, _SECONDS_A_BATCH * self.threads)
        return shortest, max(_LONG_SECONDS, 3 * shortest)

    def note_reading(self, inputs: int, seconds: float) -> None:
        """A slow generator must not keep the workers waiting for a large batch."""
        self._reading_seconds_each += _WEIGHT_OF_THE_LATEST * (seconds / inputs - self._reading_seconds_each)

    def seconds(self) -> float:
        """That a batch should take. Towards the end they are shorter, so that the workers finish together."""
        shortest, longest = self._limits()
        return min(max(self._seconds_left() / 4, shortest), longest)

    def size(self) -> int:
        limits = (
            MOST_INPUTS,
            _GROWTH * self._largest_done,
            self.seconds() / max(self._seconds_each, 1e-9),
            _LONG_SECONDS / 10 / max(self._reading_seconds_each, 1e-9),
            _MOST_BYTES / max(self._bytes_each, 1),
        )
        return max(int(min(limits)), 1)

    def has_room(self, batches: int, size: int) -> bool:
        """For one more, beside those under way. Dask queues tasks, and spreads them, once each thread has over two."""
        if size > _MOST_BYTES_UNDER_WAY:
            return batches < self.threads
        seconds = self.size() * self._seconds_each
        depth = 2 if seconds < _LONG_SECONDS / 4 else min(max(math.ceil(_BACKLOG_SECONDS / seconds), 2), 8)
        most: float = max(depth * self.threads, _LEAST_UNDER_WAY) + 1
        if self._slowest_batch > 2.5 * self._limits()[1]:
            # Dask gives a busy thread its next task early, and that would wait behind a slow input while others idle.
            # So towards the end each thread gets one batch. It comes gradually, or threads would idle at the change.
            rounds_left = self._seconds_left() / self._slowest_batch
            most = min(most, self.threads * max(1 + (rounds_left - 6) / 4, 1))
        return batches < most
