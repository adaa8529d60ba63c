"""What a cluster offers and allows."""

from dataclasses import dataclass, field, replace

from ibstack.core.units import MIB

_PLENTY = 10**6


@dataclass(frozen=True)
class NodeShape:
    count: int
    cpus: int
    memory: int
    gpus: dict[str, int] = field(default_factory=dict)
    """By type; an untyped GPU has the empty one."""
    features: frozenset[str] = frozenset()
    cpus_per_core: int = 1
    """Slurm hands out whole cores. `cpus` and `memory` leave out what it reserves for the system."""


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
    mean_memory: int = 0
    """Both stand in for the shapes."""
    default_memory_per_cpu: int | None = None
    default_memory_per_node: int | None = None
    totals: dict[str, int] = field(default_factory=dict)
    """By sacctmgr's names of resources."""

    allowed_accounts: tuple[str, ...] = ()
    """Empty if all are, as is `allowed_qos`."""
    allowed_qos: tuple[str, ...] = ()
    denied_accounts: tuple[str, ...] = ()
    denied_qos: tuple[str, ...] = ()

    def open_to_all(self) -> "Partition":
        return replace(self, allowed_accounts=(), allowed_qos=(), denied_accounts=(), denied_qos=())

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
    max_submitted_in_account: int | None = None
    max_running_in_account: int | None = None
    is_relative: bool = False
    """Its `resources` are percentages."""
    submitted: int = 0
    submitted_in_account: int = 0
    """The user's jobs that count against it now."""

    def as_amounts(self, totals: dict[str, int]) -> "Quota":
        if not self.is_relative:
            return self
        percent = {name: 100 * (MIB if name == "mem" else 1) for name in totals}
        resources = {
            kind: {name: totals[name] * share // percent[name] for name, share in limits.items() if name in totals}
            for kind, limits in self.resources.items()
        }
        return replace(self, resources=resources, is_relative=False)


@dataclass(frozen=True)
class QueuedGroup:
    """Jobs of the user's that are alike."""

    count: int
    qos: str = ""
    account: str = ""
    partitions: tuple[str, ...] = ()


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
    read_at: float = 0
    """When Slurm said so."""


@dataclass(frozen=True)
class Site:
    partitions: dict[str, Partition] = field(default_factory=dict)
    """Empty if Slurm was not asked."""
    array_limit: int = 1001
    max_jobs: int | None = None
    associations: tuple[Association, ...] = ()
    qos: dict[str, Quota] = field(default_factory=dict)
    queued: tuple[QueuedGroup, ...] = ()
    default_account: str = ""
    name: str = ""
    has_filter: bool = False
    """A plugin sees each job, and may change it."""
    routes: dict[str, str] = field(default_factory=dict)
    """The partitions in which Slurm has said that it would put the jobs, by group or role."""
    choices: dict[str, str] = field(default_factory=dict)
    """Likewise, the partition to plan for where jobs name several."""
    totals: dict[str, int] = field(default_factory=dict)
    architectures: tuple[str, ...] = ()
    """Of the workers' partitions, which may differ from the login node's."""

    allocation: Allocation | None = None
    """The current one, if the run is to use it."""

    def _association(self, partition: str, account: str | None) -> Association | None:
        fitting = [
            a for a in self.associations if (account or a.account) == a.account and a.partition in ("", partition)
        ]
        # With several accounts and none named, it is not known which one Slurm will take.
        known = len({association.account for association in fitting}) == 1
        return max(fitting, key=lambda a: a.partition) if known else None

    def default_qos(self, partition: str, account: str | None) -> str:
        association = self._association(partition, account)
        return association.default_qos if association else ""

    def quotas(self, partition: Partition | None, account: str | None, qos: str | None) -> list[Quota]:
        """Those that apply to a job, the one that wins first."""
        account = account or self.default_account or None
        association = self._association(partition.name if partition else "", account)
        account = association.account if association else account
        job_qos, partition_qos = qos or (association.default_qos if association else ""), partition and partition.qos
        of_job = self._of_qos(job_qos, account, self.totals)
        of_partition = self._of_qos(partition_qos or "", account, partition.totals if partition else {})
        order = [of_job, of_partition] if of_job and of_job.overrides_partition_qos else [of_partition, of_job]
        return [quota for quota in (*order, association and self._of_association(association)) if quota]

    def _of_qos(self, name: str, account: str | None, totals: dict[str, int]) -> Quota | None:
        if name not in self.qos:
            return None
        having = {partition.name for partition in self.partitions.values() if partition.qos == name}
        jobs = [group for group in self.queued if group.qos == name or having.intersection(group.partitions)]
        return replace(
            self.qos[name].as_amounts(totals),
            submitted=sum(group.count for group in jobs),
            submitted_in_account=sum(group.count for group in jobs if group.account == account),
        )

    def _of_association(self, association: Association) -> Quota:
        apart = {other.partition for other in self.associations if other.account == association.account} - {""}

        def belongs(group: QueuedGroup) -> bool:
            own = apart.intersection(group.partitions)
            return association.partition in own if association.partition else not own

        jobs = (group for group in self.queued if group.account == association.account and belongs(group))
        return replace(association.quota, submitted=sum(group.count for group in jobs))

    def without_quotas(self) -> "Site":
        return replace(self, associations=(), qos={})

    def without_limits(self) -> "Site":
        """Its nodes still size the jobs."""

        def freed(partition: Partition) -> Partition:
            shapes = tuple(replace(shape, count=shape.count * _PLENTY) for shape in partition.shapes)
            return replace(
                partition.open_to_all(), state="UP", max_time=None, max_nodes=None, min_nodes=0, shapes=shapes
            )

        partitions = {name: freed(partition) for name, partition in self.partitions.items()}
        return replace(self.without_quotas(), partitions=partitions, max_jobs=None)
