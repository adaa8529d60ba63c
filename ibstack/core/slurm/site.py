"""What a cluster offers and allows."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class NodeShape:
    count: int
    cpus: int
    memory: int
    gpus: dict[str, int] = field(default_factory=dict)
    """By type; an untyped GPU has the empty one."""
    features: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool = False
    state: str = "UP"
    max_time: int | None = None
    max_nodes: int | None = None
    min_nodes: int = 0
    max_cpus_per_node: int | None = None
    max_memory_per_node: int | None = None
    max_memory_per_cpu: int | None = None
    whole_nodes: bool = False
    qos: str = ""
    nodes: str = ""
    shapes: tuple[NodeShape, ...] = ()
    """Empty where sinfo does not show the nodes."""
    mean_cpus: int = 0

    def usable_shapes(self) -> list[NodeShape]:
        """What a job can have of each kind of node."""
        usable = []
        for shape in self.shapes:
            cpus = min(shape.cpus, self.max_cpus_per_node or shape.cpus)
            caps = (shape.memory, self.max_memory_per_node, cpus * (self.max_memory_per_cpu or 0))
            usable.append(replace(shape, cpus=cpus, memory=min(filter(None, caps), default=0)))
        return usable


@dataclass(frozen=True)
class Quota:
    """The limits of one association or QOS."""

    owner: str
    max_submitted: int | None = None
    max_running: int | None = None
    max_time: int | None = None
    resources: dict[str, dict[str, int]] = field(default_factory=dict)
    """By sacctmgr's names, such as MaxTRESPU and then cpu. Memory is in bytes."""
    overrides_partition_time: bool = False
    overrides_partition_qos: bool = False


@dataclass(frozen=True)
class Association:
    account: str
    partition: str
    default_qos: str
    quota: Quota


@dataclass(frozen=True)
class AllocatedNode:
    host: str
    cpus: int
    memory: int
    """0 where Slurm does not schedule it."""
    gpus: int = 0


@dataclass(frozen=True)
class Allocation:
    job_id: str
    nodes: tuple[AllocatedNode, ...]
    seconds_left: int


@dataclass(frozen=True)
class Site:
    partitions: dict[str, Partition] = field(default_factory=dict)
    """Empty if Slurm was not asked."""
    array_limit: int = 1001
    max_jobs: int | None = None
    associations: tuple[Association, ...] = ()
    qos: dict[str, Quota] = field(default_factory=dict)
    queued_jobs: int = 0
    """The user's, now."""
    architectures: tuple[str, ...] = ()
    """Of the workers' partitions, which may differ from the login node's."""

    allocation: Allocation | None = None
    """The current one, if the run is to use it."""

    def quotas(self, partition: Partition | None, account: str | None, qos: str | None) -> list[Quota]:
        """Those that apply to a job, the one that wins first."""
        name = partition.name if partition else ""
        fitting = [a for a in self.associations if account in (None, a.account) and a.partition in ("", name)]
        # With several accounts and none named, it is not known which one Slurm will take.
        known = len({association.account for association in fitting}) == 1
        association = max(fitting, key=lambda a: a.partition) if known else None
        of_job = self.qos.get(qos or (association.default_qos if association else ""))
        of_partition = self.qos.get(partition.qos if partition else "")
        order = [of_job, of_partition] if of_job and of_job.overrides_partition_qos else [of_partition, of_job]
        return [quota for quota in (*order, association.quota if association else None) if quota]
