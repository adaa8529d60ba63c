"""What the fleet can ask for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from ibstack.core.slurm.jobs import Array, Group
from ibstack.runtime.scheduler.worker_jobs import WorkerJob

Purpose = Literal["replace", "renew", "grow"]


@dataclass(frozen=True)
class Submit:
    purpose: Purpose
    group: Group
    workers: int
    arrays: Sequence[Array]
    renews: Sequence[WorkerJob] = ()
    bad_nodes: Sequence[str] = ()


@dataclass(frozen=True)
class Cancel:
    job_ids: Sequence[str]


@dataclass(frozen=True)
class RetireJob:
    job: WorkerJob
    dead: Collection[str] = ()
    """Nodes that can hand over nothing."""
    is_expiring: bool = False


@dataclass(frozen=True)
class RetireWorkers:
    """The job goes on with the rest."""

    job: WorkerJob
    count: int


@dataclass(frozen=True)
class FailWaitingTasks:
    """Those that only these pools could run."""

    pools: frozenset[str]
    reason: str


@dataclass(frozen=True)
class WarnClients:
    text: str


class PollSoon:
    """Something has changed that only Slurm can explain."""


Action = Submit | Cancel | RetireJob | RetireWorkers | FailWaitingTasks | WarnClients | PollSoon
