"""history.json: what a run has done and used. The scheduler rewrites it, and it has a bounded size."""

from dataclasses import dataclass, field
from typing import NamedTuple

TRANSPORTS = ("rdma", "within_nodes", "tcp")
SAVE_SECONDS = 15
"""At most. A young run saves more often, so that a kill loses only a small part of it."""
SPARE_SECONDS = 30
"""A job counts as spare once it has had no task and no data for this long."""
SWEEP_FAILURES = "ibstack-sweep-failures"
"""The topic on which a sweep tells of its failed inputs, as their number and the fields of the first FailedTasks."""
SWEEP_INPUT, SWEEP_BATCH = "sweep input ", "sweep batch "
"""How the call of a sweep's task begins, if it has one input and if it has several."""


class Sample(NamedTuple):
    """Counts at one moment, and totals up to it. So every other one can be dropped, and the rates stay right."""

    time: float
    workers: int
    memory: int
    """Of all workers."""
    cpu_seconds: float
    rdma: int
    within_nodes: int
    tcp: int
    memory_limit: int | None = None
    """Of all workers."""
    fullest: float | None = None
    """The largest share of its own limit that any worker has used since the sample before."""


@dataclass(frozen=True)
class Death:
    time: float
    node: str
    cause: str
    task: str | None = None
    worker: str | None = None
    """None where the node's whole job was lost."""
    is_of_memory: bool = False
    call: str | None = None
    """The task's function and arguments."""
    other_tasks: int = 0
    """That ran beside it, and are as likely to be the cause."""
    pool: str | None = None


@dataclass(frozen=True)
class FailedTask:
    call: str
    error: str


@dataclass(frozen=True)
class TaskKind:
    name: str
    count: int
    seconds: float


@dataclass(frozen=True)
class SlowNode:
    node: str
    factor: float
    """Its time for the same kinds of task, against the other nodes'."""
    tasks: int


@dataclass
class Held:
    core_seconds_held: float = 0
    gpu_seconds_held: float = 0
    cores_held: int = 0
    gpus_held: int = 0
    """Both at the history's `time`."""


@dataclass
class PoolHistory(Held):
    """Of the workers of one group, and their jobs."""

    core_seconds_used: float = 0
    core_seconds_spare: float = 0
    thread_seconds: float = 0
    busy_thread_seconds: float = 0
    most_workers: int = 0
    most_nodes: int = 0
    most_cores: int = 0
    most_tasks: int = 0
    """That were running, or waiting for a thread, at one moment."""
    peak_worker_memory: int = 0
    peak_data: int = 0
    """The results that all of its workers held together."""
    bytes_spilled: int = 0
    death_count: int = 0


@dataclass
class History(Held):
    time: float = 0
    first_job_started: float = 0
    """Of the workers'."""
    jobs: list[str] = field(default_factory=list)
    core_seconds_used: float = 0
    thread_seconds: float = 0
    busy_thread_seconds: float = 0
    """Those in which a worker's thread had a task."""
    saturated_seconds: float = 0
    """Those in which the scheduler had hardly a pause."""
    most_workers: int = 0
    peak_worker_memory: int = 0
    peak_scheduler_memory: int = 0
    scheduler_memory: int | None = None
    bytes_spilled: int = 0
    bytes_moved: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TRANSPORTS, 0))
    death_count: int = 0
    deaths: list[Death] = field(default_factory=list)
    """The first ones and the latest."""
    task_count: int = 0
    """Of those that finished."""
    failed_task_count: int | None = None
    failed_tasks: list[FailedTask] = field(default_factory=list)
    """The first ones."""
    unfinished_task_count: int | None = None
    task_kinds: list[TaskKind] = field(default_factory=list)
    slow_node: SlowNode | None = None
    samples: list[list[float]] = field(default_factory=list)
    """Each has the fields of Sample."""
    pools: dict[str, PoolHistory] = field(default_factory=dict)
    is_final: bool | None = None
    """Whether the scheduler wrote it as the run ended."""
