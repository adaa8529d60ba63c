"""How many workers an adaptive pool should have: quick to grow, slow to shrink, by whole nodes."""

import math
from collections import deque

from ibstack.core.run.files import AdaptRequest
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.scheduler.actions import Action
from ibstack.runtime.scheduler.fleet import Fleet

_SAMPLE_SECONDS = 1
_SAMPLES_TO_GROW = 2
_PAUSE_SECONDS = 60


class AdaptPolicy:
    def __init__(self, group: Group, wish: AdaptRequest):
        self.pool, self._per_node = group.name, group.workers_per_node
        self._least, self._most = wish.minimum, wish.maximum
        self._wait, self.target_duration = wish.wait, wish.target_duration
        self._samples: deque[tuple[float, int]] = deque()
        self._next = 0.0

    def is_due(self, now: float) -> bool:
        return now >= self._next

    def pause(self, now: float) -> None:
        self._next = now + _PAUSE_SECONDS

    def decide(self, fleet: Fleet, demand: int, now: float) -> list[Action]:
        target = self.target(demand, size := fleet.size(self.pool), now)
        if target < size or (target > size and fleet.may_grow(self.pool)):
            return fleet.scale(target, self.pool, exactly=False)
        return []

    def target(self, demand: int, size: int, now: float) -> int:
        self._next = now + _SAMPLE_SECONDS
        wanted = min(max(math.ceil(demand / self._per_node) * self._per_node, self._least), self._most)
        self._samples.append((now, wanted))
        while len(self._samples) > _SAMPLES_TO_GROW and now - self._samples[1][0] >= self._wait:
            self._samples.popleft()
        values = [value for _, value in self._samples]
        if len(values) >= _SAMPLES_TO_GROW and min(values[-_SAMPLES_TO_GROW:]) > size:
            return min(values[-_SAMPLES_TO_GROW:])
        # Shrink only to the highest demand of a whole waiting period.
        return min(size, max(values)) if now - self._samples[0][0] >= self._wait else size
