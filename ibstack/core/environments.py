"""Which Pythons and Dasks the runtime serves, and what a trial of a user's environment finds."""

import re
from dataclasses import dataclass, field
from typing import Literal

# The runtime starts its processes with python -P.
OLDEST_PYTHON = (3, 11)
# Scheduler.close, which the runtime overrides, took other arguments before.
OLDEST_DASK = (2025, 5)
NEWEST_TESTED_DASK = (2026, 11)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def dotted_release(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


@dataclass(frozen=True)
class Trial:
    problem: Literal["", "missing", "unfit", "broken"] = ""
    detail: str = ""
    """The missing packages, or what is wrong."""
    versions: dict[str, str] = field(default_factory=dict)
