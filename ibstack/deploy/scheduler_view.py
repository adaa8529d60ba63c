"""What programs read from `cluster.scheduler`, though the scheduler is a process of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from distributed.core import Status


class _Remote:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the scheduler is in another process, so there is no {name} here. "
            "Use cluster.scheduler_info, or client.run_on_scheduler()."
        )


@dataclass(frozen=True)
class WorkerView(_Remote):
    address: str
    name: str
    host: str
    nthreads: int
    memory_limit: int
    resources: Mapping[str, float]
    local_directory: str


@dataclass(frozen=True)
class Service:
    port: int


@dataclass(frozen=True, repr=False)
class SchedulerView(_Remote):
    address: str
    contact_address: str | None
    status: Status
    _info: Mapping[str, Any]

    @property
    def id(self) -> str:
        return str(self._info["id"])

    @property
    def ip(self) -> str:
        return urlsplit(self.address).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.address).port or 0

    @property
    def services(self) -> dict[str, Service]:
        return {name: Service(port) for name, port in self._info["services"].items()}

    @property
    def workers(self) -> dict[str, WorkerView]:
        """By address."""
        fields = ("name", "host", "nthreads", "memory_limit", "resources", "local_directory")
        connected = list(self._info["workers"].items())  # The cluster's own thread changes it.
        return {address: WorkerView(address, *(worker[name] for name in fields)) for address, worker in connected}

    @property
    def total_nthreads(self) -> int:
        return sum(worker.nthreads for worker in self.workers.values())

    def identity(self) -> Mapping[str, Any]:
        return self._info

    def __repr__(self) -> str:
        return f"<Scheduler {self.address!r}, workers: {len(self._info['workers'])}>"
