"""What the scheduler and a node's agent say to each other. The agent opens with its NodeState."""

from dataclasses import dataclass
from typing import Any, TypedDict

from ibstack.core.run.files import GpuWorker


class Welcome(TypedDict):
    plugins: dict[str, bytes]


class Request(TypedDict, total=False):
    """ping, refresh, restart, leave, or one of Dask's own messages to a nanny."""

    op: str
    number: int
    names: list[str] | None
    """The names of the workers that are meant, or None for all."""
    hung: bool
    name: str
    plugin: bytes


class Reply(TypedDict):
    number: int
    """The number of the request. Replies may come in any order, so a slow one holds up no other."""
    answer: Any


DEATH_SUFFIX = ".death"
"""A GPU worker's nanny leaves a WorkerDeath for the agent in a file with this suffix."""


class WorkerDeath(TypedDict):
    time: float
    name: str
    cause: str
    memory: int
    """Its last known size, if it died for that; else 0."""
    tasks: list[str]
    """The keys that it was running, if that is known."""


class NodeUpdate(TypedDict):
    """The answer to a ping."""

    restarts: int
    gpu_workers: list[GpuWorker]
    deaths: list[WorkerDeath]
    """The deaths since the last ping."""
    cpu_seconds: float
    """What the agent itself has used."""


def node_of(worker_name: object) -> str:
    return str(worker_name).rpartition("-")[0]


@dataclass(frozen=True)
class GpuReport:
    """What a GPU worker writes for its node's agent."""

    pid: int
    restarts: int
    status: GpuWorker
