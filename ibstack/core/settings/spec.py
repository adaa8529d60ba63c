"""Spec: everything that a user can ask for."""

from dataclasses import dataclass, replace
from typing import Any

from ibstack.core.settings import value_types as k
from ibstack.core.settings.pools import POOLS, Pool
from ibstack.core.settings.schema import keys, section, setting
from ibstack.core.settings.sections import (
    BuildSettings,
    ClientSettings,
    GpuSettings,
    SchedulerSettings,
    SlurmSettings,
    UcxSettings,
)
from ibstack.core.units import MIB

SETTINGS_FORMAT = 1
# These may be written without "slurm.", and have flags.
PLAIN_SLURM_KEYS = ("cluster", "partition", "account", "qos", "constraint", "reservation", "exclusive")
UNAUTHENTICATED = ("ucx", "tcp")
NO_IMAGE = "none"


@dataclass(frozen=True)
class Spec:
    name: str | None = setting(k.NAME, None, "Name of the run.", unset="made up")
    image: str = setting(
        k.PATH,
        "default",
        "The name of an image that ibstack built, any SIF file or sandbox, docker://..., or none for no container.",
    )
    python_env: str | None = setting(
        k.PATH,
        None,
        "Run on this conda or virtual environment: its folder or name, or `active`.",
        unset="the image's Python; with no image, the one that submits",
    )
    here: bool = setting(k.FLAG, False, "Use the nodes of the current allocation, and queue nothing.")
    workers: int = setting(k.WORKERS, 1, "Number of workers. With `here`, by default as many as fit.")
    workers_per_node: int | None = setting(
        k.count(1, 65536), None, "The most workers to put on one node.", unset="what fits"
    )
    threads: int = setting(k.count(1, 4096), 1, "Threads of each worker. Each thread gets a CPU.")
    memory_per_worker: int | None = setting(
        k.size(32 * MIB), None, "Memory limit of each worker.", unset="its CPUs' share of the node"
    )
    time: int = setting(k.duration(60), 3600, "Time limit of worker jobs.")
    min_time: int | None = setting(
        k.duration(60), None, "The shortest time limit that Slurm may give, to start a job sooner.", unset="time"
    )
    check: bool = setting(k.FLAG, True, "Refuse what is over the site's limits, or leave that to Slurm.")
    protocol: str = setting(
        k.choice("tls-ucx", "ucx", "tls", "tcp"), "tls-ucx", "How data travels. ucx and tcp have no authentication."
    )
    require_authentication: bool = setting(k.FLAG, False, "Refuse the protocols ucx and tcp.")
    rdma: str = setting(
        k.choice("auto", "require", "off", no="off"), "auto", "auto uses RDMA where a node has an active port."
    )
    shuffle: str = setting(k.choice("node", "dask"), "node", "Rechunks and joins use ibstack's shuffle, or Dask's own.")
    interface: str | dict[str, str] | None = setting(
        k.BY_ROLE,
        None,
        "Network interface, by name, pattern or subnet. It may differ by role.",
        unset="IPoIB",
    )
    min_workers: int | None = setting(
        k.count(), None, "The run is ready when this many workers have connected.", unset="all"
    )
    nodes_per_job: int | None = setting(
        k.count(), None, "Nodes in each array task.", unset="1, or what the site's job limit needs"
    )
    gpus_per_node: int | None = setting(k.count(1, 64), None, "GPUs on each node. Each gets one worker.")
    cpu_workers: int = setting(k.count(0), 0, "CPU workers beside the GPU workers.")
    cpu_partition: str | None = setting(k.PARTITIONS, None, "Partition of those CPU workers.", unset="slurm.partition")
    cpu_constraint: str | None = setting(
        k.WORD, None, "Node features of those CPU workers, or none.", unset="slurm.constraint"
    )
    cpu_options: tuple[str, ...] | None = setting(
        k.OPTIONS, None, "More sbatch options for those CPU workers, or [] for none.", unset="slurm.options"
    )
    pools: dict[str, Pool] = setting(POOLS, {}, "More kinds of worker, by name: big.workers=2.")
    adapt: tuple[int, int] | None = setting(k.SPAN, None, "Follow the load, between MIN and MAX workers.")
    renew: bool = setting(k.FLAG, False, "Replace worker jobs before their time limit.")
    retire_before: int | None = setting(
        k.duration(5), None, "Workers retire this long before the limit.", unset="a tenth of time, 20s to 5m"
    )
    adapt_wait: int = setting(k.duration(2), 120, "How long nodes must be spare before adapt gives them up.")
    max_replacements: int = setting(k.count(0), 3, "How many worker jobs that fail in a row are replaced.")
    idle_timeout: int = setting(k.duration(optional=True), 1800, "End the run after this long with no client.")
    startup_timeout: int = setting(k.duration(5), 600, "How long a started job may take to be ready.")
    bind: tuple[str, ...] = setting(k.PATHS, (), "Folders for the containers: SOURCE[:TARGET[:ro]].")
    contain: bool = setting(k.FLAG, False, "Hide the home folder and /tmp from the containers.")
    env: dict[str, str] = setting(k.ENVIRONMENT, {}, "Variables for scheduler, workers and clients.")
    pass_env: tuple[str, ...] = setting(
        k.VARIABLE_NAMES,
        (),
        "Variables to pass on where sbatch cannot, as through ssh. Give names, or patterns such as AWS_*.",
    )
    prologue: str = setting(k.SCRIPT, "", "Bash commands that each job runs first, such as `module load`.")
    scratch: str = setting(k.PATH, "$TMPDIR", "Node-local folder. Variables are expanded on the node.")
    runs_dir: str | None = setting(k.PATH, None, "Where runs and logs are kept.", unset="~/.ibstack/runs")
    preload: tuple[str, ...] = setting(
        k.PATHS, (), "Modules or .py scripts that each worker loads as it starts, as with Dask's --preload."
    )
    resources: dict[str, float] = setting(k.AMOUNTS, {}, "Dask resources of each worker.")
    dask: dict[str, Any] = setting(k.FREE_FORM, {}, "Dask configuration for scheduler, workers and clients.")
    dashboard: str = setting(k.ADDRESS, ":8787", "The dashboard's address on the scheduler's node, or off.")
    dashboard_secret: bool = setting(k.FLAG, True, "Only the run's own link opens the dashboard.")
    copy_image: bool = setting(k.FLAG, False, "Copy the image to each node's scratch folder first.")
    image_stores: tuple[str, ...] = setting(
        k.PATHS, (), "More folders of images, searched after those in IBSTACK_IMAGES."
    )
    trusted_keys: tuple[str, ...] = setting(k.PATHS, (), "Run only images signed with one of these PEM keys.")
    slurm: SlurmSettings = section(SlurmSettings)
    scheduler: SchedulerSettings = section(SchedulerSettings)
    clients: ClientSettings = section(ClientSettings)
    ucx: UcxSettings = section(UcxSettings)
    gpu: GpuSettings = section(GpuSettings)
    build: BuildSettings = section(BuildSettings)

    @property
    def uses_ucx(self) -> bool:
        return self.protocol in ("tls-ucx", "ucx")

    @property
    def has_image(self) -> bool:
        return self.image != NO_IMAGE

    @property
    def most_workers(self) -> int:
        return sum(pool.most_workers for pool in self.all_pools().values()) or 1

    @property
    def has_gpus(self) -> bool:
        return any(pool.gpus_per_node for pool in self.all_pools().values())

    @property
    def names_several_partitions(self) -> bool:
        """Whether any of its jobs leaves Slurm a choice."""
        pools = (pool.partition for pool in self.all_pools().values())
        return any(
            "," in names
            for names in (self.slurm.partition, self.scheduler.partition, self.clients.partition, *pools)
            if names
        )

    @property
    def adapts(self) -> bool:
        return any(pool.adapt for pool in self.all_pools().values())

    @property
    def starts_empty(self) -> bool:
        """Such a run is there to be scaled, so it outlasts its worker jobs."""
        return not (self.workers or self.adapt or self.here)

    @property
    def retire_margin(self) -> int:
        return self.retire_before or min(max((self.min_time or self.time) // 10, 20), 300)

    def cpu_pool(self) -> Pool:
        """The CPU workers beside GPU workers."""
        return Pool(
            workers=self.cpu_workers,
            workers_per_node=self.workers_per_node,
            partition=self.cpu_partition,
            constraint=self.cpu_constraint or self.slurm.constraint,
            options=self.cpu_options,
        )

    def all_pools(self) -> dict[str, Pool]:
        """The first is the one that the top-level keys describe."""
        first = Pool(self.workers, self.adapt, workers_per_node=self.workers_per_node, gpus_per_node=self.gpus_per_node)
        pools = {"gpu" if self.gpus_per_node else "cpu": first}
        if self.gpus_per_node and self.cpu_workers:
            pools["cpu"] = self.cpu_pool()
        return pools | self.pools

    def for_group(self, name: str) -> "Spec":
        return self.for_pool(self.all_pools().get(name) or self.cpu_pool())

    def for_pool(self, pool: Pool) -> "Spec":
        """With the pool's keys laid over the others. What concerns the run's size stays the whole run's."""

        def given(*names: str) -> dict[str, Any]:
            return {name: value for name in names if (value := getattr(pool, name)) is not None}

        slurm = self.slurm
        if pool.partition not in (None, slurm.partition):
            slurm = replace(slurm, constraint=None)
        if pool.memory_per_worker:
            slurm = replace(slurm, options=tuple(option for option in slurm.options if not option.startswith("--mem")))
        slurm = replace(
            slurm, **given("partition", "account", "qos", "constraint", "reservation", "exclusive", "options")
        )
        if (pool.constraint or "").lower() == "none":
            slurm = replace(slurm, constraint=None)
        shape = given("threads", "memory_per_worker", "nodes_per_job", "time", "min_time", "resources")
        if pool.time and not pool.min_time:
            shape["min_time"] = None
        return replace(self, slurm=slurm, workers_per_node=pool.workers_per_node, **shape)

    def resources_of(self, name: str, threads: int) -> dict[str, float]:
        """The Dask resources of each worker of a pool."""
        resources = self.for_group(name).resources
        if self.has_gpus:
            resources = {"GPU": 1} | resources if self.all_pools()[name].gpus_per_node else resources | {"CPU": threads}
        return resources | {name: 1} if name in self.pools else resources

    def grown_to(self, total: int) -> "Spec":
        """What depends on a run's size follows the most workers that it has been asked for."""
        if total <= self.most_workers:
            return self
        _, *others = self.all_pools().values()
        return replace(self, workers=total - sum(pool.most_workers for pool in others), adapt=None)

    def interface_for(self, role: str) -> str | None:
        return self.interface.get(role) if isinstance(self.interface, dict) else self.interface


KEYS = keys(Spec)
