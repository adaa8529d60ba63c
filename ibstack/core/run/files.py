"""What each file of a run directory holds. Stored runs must still open, so a new field needs a default."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict, get_args

from ibstack.core.errors import IbstackError
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.run.reasons import EndCode, StopCode
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Array, Group
from ibstack.core.units import plural

RUN_FORMAT = 1
ROLES = ("scheduler", "workers", "clients")
BackendName = Literal["queue", "allocation", "host"]
NO_RUN = "none"
"""In the place of a client's INDEX/COUNT, for a command that joins no run."""


@dataclass(frozen=True)
class RunRecord:
    """run.json: what was asked for. It never changes."""

    name: str
    token: str
    user: str
    created: float
    image: str
    workdir: str
    groups: tuple[Group, ...]
    scheduler_time: int
    versions: dict[str, str]
    client_jobs: int = 0
    spec: Spec = field(default_factory=Spec)
    format: int = RUN_FORMAT
    env_folders: tuple[str, ...] = ()
    """Of python_env and its interpreter, which the containers may only read."""
    source_folders: tuple[str, ...] = ()
    """Of its editable packages."""
    passed_names: tuple[str, ...] = ()
    """What pass_env has matched."""
    room: dict[str, int] = field(default_factory=dict)
    """In an allocation, the CPUs that each host has for workers."""
    backends: dict[str, BackendName] = field(default_factory=dict)
    """Where each role's jobs go. By default, to the queue."""
    python: str = IMAGE_PYTHON
    """Starts each role."""
    is_gpu_image: bool = False
    can_adapt_later: bool = True
    """Part of format 1: the clients inside stored images ask for it."""
    cluster: str = ""
    image_stamp: str = ""
    image_sha256: str = ""
    """Of an image whose signature is required. No role starts on other bytes."""
    asked: Spec | None = None
    """The settings before they were fitted to the site."""
    is_foreign_image: bool = False
    """ibstack did not build it, so it has a Python of its own and may have no UCX."""
    spare_ucx: str = ""
    """The prefix of a UCX with its verbs libraries, for roles that find no other."""
    why_no_image: str = ""
    """For a run that asked for an image, and whose python_env cannot run in it."""
    imports_from_workdir: bool = True
    """False where other accounts can put modules there."""

    @property
    def has_ibstack_image(self) -> bool:
        return self.spec.has_image and not self.is_foreign_image

    @property
    def shared_workdir(self) -> str:
        """The working folder, if every role has it on its path."""
        return self.workdir if self.imports_from_workdir else ""

    @property
    def preloads(self) -> tuple[str, ...]:
        """A prologue may change the folder, so scripts get their whole path."""
        return tuple(os.path.join(self.workdir, name) if name.endswith(".py") else name for name in self.spec.preload)

    def job_name(self, role: str) -> str:
        """Jobs are found and cancelled by name: unlike an id, it is never another run's."""
        return f"{self.name}.{role}.{self.token}"

    @property
    def job_names(self) -> list[str]:
        return [self.job_name(role) for role in ROLES]

    def group(self, name: str) -> Group:
        return next(group for group in self.groups if group.name == name)


@dataclass(frozen=True)
class Variables:
    """variables.json: those that pass_env names. They are often tokens, so it goes when the run ends."""

    passed: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class QueuedJobs:
    """jobs.json."""

    scheduler: str
    arrays: tuple[Array, ...]


class GpuWorker(TypedDict):
    """What holds now, not what was asked for. Programs get it as a mapping."""

    name: str
    device: str
    model: str
    uuid: str
    memory_used: int | None
    memory_total: int | None
    device_memory_limit: int | None
    allocator: list[str]
    pool_size: int | None
    ucx_tls: str | None
    ucx_net_devices: str | None
    sends_gpu_memory: bool
    why_host_memory: str


@dataclass(frozen=True)
class NodeState:
    node: str
    host: str
    group: str
    address: str
    interface: str
    transport: str
    rdma_devices: list[str]
    notes: list[str]
    job_started: float
    entered: float
    imported: float
    workers: int = 0
    restarts: int = 0
    gpu_workers: list[GpuWorker] = field(default_factory=list)
    cpus: int = 0
    """That Slurm has given its job here."""


@dataclass(frozen=True)
class PoolState:
    name: str
    workers: int
    expected_workers: int


@dataclass(frozen=True)
class JobState:
    node: str
    job_id: str
    group: str
    workers: int


@dataclass(frozen=True)
class RunState:
    """state.json: the scheduler's last word."""

    address: str
    control: tuple[str, int]
    """Where it listens for the nodes' agents."""
    host: str
    transport: str
    dashboard: tuple[str, int] | None
    started: float
    workers: int = 0
    leaving: int = 0
    """Those of the workers that are to retire."""
    expected: int = 0
    clients: int = 0
    ready: bool = False
    ready_at: float = 0
    ends_at: int = 0
    notes: tuple[str, ...] = ()
    nodes: tuple[NodeState, ...] = ()
    retirement_is_stuck: bool = False
    takes_code_folders: bool = True
    """Part of format 1: the clients inside stored images ask for it."""
    grown_to: int = 0
    """The most workers that `scale` or adapt has asked for."""
    pools: tuple[PoolState, ...] = ()
    jobs: tuple[JobState, ...] = ()
    """The worker jobs that are meant to stay, queued or running: one entry for each of their nodes."""
    shuffle: str = "dask"
    """The one in force: node or dask."""
    dashboard_secret: str = field(default="", repr=False)
    time: float = 0


@dataclass(frozen=True)
class AdaptRequest:
    minimum: int
    maximum: int
    wait: int
    """As adapt_wait."""
    target_duration: float | None = None


@dataclass(frozen=True)
class ScaleRequest:
    """requests/*.request."""

    workers: int
    nodes_per_job: int | None = None
    """Of new jobs, as planned against the site just now."""
    adapt: AdaptRequest | None = None
    """In place of `workers`."""
    drops_data: bool = False
    """The last workers go at once, whatever they hold."""
    pool: str = ""
    """By default, the first."""
    leaving: tuple[str, ...] = ()
    """Nodes whose jobs go first."""


@dataclass(frozen=True)
class ScaleDone:
    """requests/*.reply."""

    time: float


@dataclass(frozen=True)
class Failure:
    """nodes/*.json, and the other form of a reply."""

    error: str
    hint: str = ""

    @staticmethod
    def of(error: IbstackError) -> "Failure":
        return Failure(error.message, error.hint)


@dataclass(frozen=True)
class Exit:
    """exits/*.json: how a job's script ended on a node."""

    status: int
    stage: str = ""
    cancelled: bool = False
    host: str = ""


@dataclass(frozen=True)
class Ending:
    """end.json."""

    state: str
    """stopped or failed."""
    reason: str
    hint: str = ""
    log: str = ""
    """A file in logs/."""
    time: float = 0
    reason_code: EndCode = "unknown"

    @staticmethod
    def because(code: EndCode, reason: str, hint: str = "", log: str = "") -> "Ending":
        return Ending("stopped" if code in get_args(StopCode) else "failed", reason, hint, log, reason_code=code)


def scheduler_failed(reason: str) -> Ending:
    return Ending.because("scheduler-failed", reason, log="scheduler.log")


def clients_ending(statuses: Sequence[int | None]) -> Ending:
    """A client that Slurm ended has no exit status."""
    for index, status in enumerate(statuses):
        if status != 0:
            how = f"exited with status {status}" if status else "was ended by Slurm"
            how += (
                f", as after signal {status - 128} ({signal.strsignal(status - 128)})"
                if status and 128 < status < 160
                else ""
            )
            hint = "`ibstack logs --role clients` shows all that it printed."
            return Ending.because("client-failed", f"client {index} {how}", hint, f"client-{index}.log")
    return Ending.because("clients-finished", f"its {plural(len(statuses), 'client')} finished")
