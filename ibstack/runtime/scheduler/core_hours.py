"""Adds up the cores and GPUs that a run's jobs hold. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from ibstack.core.run.history import Held


class HeldResources(NamedTuple):
    since: float
    cores: int
    gpus: int = 0
    pool: str = ""
    """Empty for the scheduler and the clients."""


class CoreHours:
    """A job's start and size may become known only later, so it is counted whole each time."""

    def __init__(self) -> None:
        self._holds: dict[str, HeldResources] = {}
        self._ended_core_seconds = self._ended_gpu_seconds = 0.0

    def update(self, history: Held, holds: Mapping[str, HeldResources], now: float) -> None:
        for hold in (hold for job, hold in self._holds.items() if job not in holds):
            self._ended_core_seconds += hold.cores * (now - hold.since)
            self._ended_gpu_seconds += hold.gpus * (now - hold.since)
        self._holds, live = dict(holds), holds.values()
        history.core_seconds_held = self._ended_core_seconds + sum(hold.cores * (now - hold.since) for hold in live)
        history.gpu_seconds_held = self._ended_gpu_seconds + sum(hold.gpus * (now - hold.since) for hold in live)
        history.cores_held, history.gpus_held = sum(hold.cores for hold in live), sum(hold.gpus for hold in live)
