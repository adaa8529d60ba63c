"""What the scheduler and a node's agent say to each other. The agent opens with its NodeState."""

from dataclasses import dataclass
from typing import TypedDict

from ibstack.core.run.files import GpuWorker


class Welcome(TypedDict):
    plugins: dict[str, bytes]


class Request(TypedDict, total=False):
    """ping, restart, leave, or one of Dask's own messages to a nanny."""

    op: str
    names: list[str]
    name: str
    plugin: bytes


class News(TypedDict):
    """The answer to a ping."""

    restarts: int
    gpu_workers: list[GpuWorker]


def node_of(worker_name: object) -> str:
    return str(worker_name).rpartition("-")[0]


@dataclass(frozen=True)
class GpuReport:
    """What a GPU worker writes for its node's agent."""

    pid: int
    restarts: int
    status: GpuWorker
