"""Decides what follows a worker's exit. No I/O."""

import signal
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ibstack.core.errors import IbstackError
from ibstack.core.run.reasons import how_it_ended

# Not 0, which a task may exit with.
RETIRED = 74
UNPLANNED_END = 75
LIFETIME_OVER = 76
# Asks a worker to close in good order. Children of its tasks inherit the handler, so it is no signal that others use.
CLOSE_SIGNAL = signal.SIGRTMIN + 1
_CRASHES_IN_A_LOOP = 5
_HEALTHY_SECONDS = 60


@dataclass(eq=False)
class Slot:
    index: int
    name: str
    cpus: Collection[int]
    pid: int = 0
    started: float = 0
    blameless: bool = False
    """It has had a task, or was killed on request, so its death says nothing about the node."""
    cause: str = ""
    memory: int = 0
    is_too_large: bool = False
    crashes: int = 0
    retired: bool = False
    is_asked_to_restart: bool = False


class Restart(NamedTuple):
    cause: str
    """Empty if it was planned."""
    pause: float
    """It lets the scheduler notice the death, so that the name is free again."""


def after_death(slot: Slot, status: int, now: float) -> Restart:
    """Raises if starting the worker again is of no use."""
    if status == LIFETIME_OVER or (slot.is_asked_to_restart and not slot.cause):
        slot.crashes = 0
        return Restart("", 0.1)
    cause = f"was killed because {slot.cause}" if slot.cause else how_it_ended(status)
    slot.crashes = 0 if slot.blameless or now - slot.started > _HEALTHY_SECONDS else slot.crashes + 1
    if slot.crashes >= _CRASHES_IN_A_LOOP:
        hint = "raise memory_per_worker." if slot.cause else "check the preload, env and dask settings."
        raise IbstackError(f"worker {slot.name} died {slot.crashes} times in a row; it {cause}.", hint)
    return Restart(cause, 0.1 * 2**slot.crashes)
