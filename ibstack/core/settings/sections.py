"""The nested sections of the settings."""

from dataclasses import dataclass, replace

from ibstack.core.settings import value_types as k
from ibstack.core.settings.schema import setting
from ibstack.core.units import MIB


@dataclass(frozen=True)
class SlurmSettings:
    cluster: str | None = setting(k.CLUSTER, None, "One of a site's clusters.", unset="this one")
    partition: str | None = setting(k.PARTITIONS, None, "Slurm partition.", unset="the site's default")
    account: str | None = setting(k.WORD, None, "Account to charge.")
    qos: str | None = setting(k.WORD, None, "Quality of service.")
    constraint: str | None = setting(k.WORD, None, "Node features that the jobs need.")
    reservation: str | None = setting(k.WORD, None, "Reservation to run in.")
    exclusive: bool = setting(k.FLAG, False, "Give worker jobs whole nodes.")
    memory_request: str = setting(
        k.choice("node", "cpu", "gpu", "none", no="none"),
        "node",
        "Ask for memory with --mem, --mem-per-cpu, --mem-per-gpu or not at all.",
    )
    options: tuple[str, ...] = setting(k.OPTIONS, (), "More sbatch options for worker jobs.")
    omit: tuple[str, ...] = setting(k.NAMES, (), "sbatch options that ibstack must leave out, such as --time.")
    submit_command: tuple[str, ...] = setting(k.COMMAND, ("sbatch",), "May be remote: ssh login sbatch.")
    cancel_command: tuple[str, ...] = setting(k.COMMAND, ("scancel",), "Likewise for scancel.")
    queue_command: tuple[str, ...] = setting(k.COMMAND, ("squeue",), "Likewise for squeue.")
    control_command: tuple[str, ...] = setting(k.COMMAND, ("scontrol",), "Likewise for scontrol.")
    info_command: tuple[str, ...] = setting(k.COMMAND, ("sinfo",), "Likewise for sinfo.")
    accounting_command: tuple[str, ...] = setting(k.COMMAND, ("sacctmgr",), "Likewise for sacctmgr.")

    def addressed(self) -> "SlurmSettings":
        """With `cluster` in each command, for the login node, the job scripts and the scheduler alike."""
        word = f"--clusters={self.cluster}"
        if not self.cluster or word in self.info_command:
            return self
        return replace(
            self,
            submit_command=(*self.submit_command, word),
            cancel_command=(*self.cancel_command, word),
            queue_command=(*self.queue_command, word),
            control_command=(*self.control_command, word),
            info_command=(*self.info_command, word),
        )


@dataclass(frozen=True)
class SchedulerSettings:
    cpus: int = setting(k.count(1, 4096), 2, "CPUs of the scheduler's job.")
    memory: int | None = setting(k.size(256 * MIB), None, "Its memory.", unset="4GiB, and 2MiB a worker")
    time: int | None = setting(
        k.duration(60), None, "Its time limit, which ends the run.", unset="time, and as much again to queue"
    )
    partition: str | None = setting(k.PARTITIONS, None, "Its partition.", unset="cpu_partition, else slurm.partition")
    qos: str | None = setting(k.WORD, None, "Its quality of service.", unset="slurm.qos")
    constraint: str | None = setting(
        k.WORD, None, "Its node features.", unset="slurm.constraint, in the workers' partition"
    )
    options: tuple[str, ...] = setting(k.OPTIONS, (), "More sbatch options for it.")
    port: int = setting(k.count(0, 65535), 0, "Port to try first; 0 takes any free one.")
    grace: int = setting(k.duration(10), 300, "How long it may be unresponsive before the run fails.")
    where: str = setting(k.choice("job", "here"), "job", "In a job of its own, or on the calling host.")


@dataclass(frozen=True)
class ClientSettings:
    cpus: int | None = setting(
        k.count(1, 4096), None, "CPUs of each client job of `run --detach`.", unset="scheduler.cpus"
    )
    memory: int | None = setting(k.size(256 * MIB), None, "Its memory.", unset="scheduler.memory")
    partition: str | None = setting(k.PARTITIONS, None, "Its partition.", unset="scheduler.partition")
    options: tuple[str, ...] | None = setting(
        k.OPTIONS, None, "More sbatch options for it; [] for none.", unset="scheduler.options"
    )


@dataclass(frozen=True)
class UcxSettings:
    infiniband: bool | None = setting(k.FLAG, None, "Use RDMA transports.", unset="as rdma says")
    shared_memory: bool = setting(k.FLAG, True, "Use shared memory and Unix sockets inside a node.")
    tcp: bool | None = setting(k.FLAG, None, "Let data fall back to TCP between nodes.", unset="automatic")
    rdmacm: bool | None = setting(k.FLAG, None, "Connect ucx:// through rdmacm.", unset="false")
    nvlink: bool | None = setting(k.FLAG, None, "Use CUDA IPC between GPUs.", unset="automatic")
    cuda_copy: bool | None = setting(k.FLAG, None, "Let UCX move GPU memory.", unset="automatic")
    devices: tuple[str, ...] = setting(k.NAMES, (), "RDMA ports to use, such as mlx5_0:1, in place of discovery.")
    threshold: int | None = setting(
        k.size(1024), None, "tls-ucx sends frames of this size and up as bulk data.", unset="by the message"
    )
    env: dict[str, str] = setting(k.ENVIRONMENT, {}, "UCX variables, which beat ibstack's own choices.")


@dataclass(frozen=True)
class GpuSettings:
    type: str | None = setting(k.WORD, None, "GPU type as Slurm names it, such as a100.")
    cpus_per_worker: int | None = setting(
        k.count(1, 4096), None, "CPUs of each GPU worker.", unset="threads, and one more for communication"
    )
    rmm_pool_size: int | float | None = setting(k.SIZE_OR_SHARE, None, "Initial RMM pool of a worker.")
    rmm_maximum_pool_size: int | float | None = setting(k.SIZE_OR_SHARE, None, "Limit of that pool.")
    rmm_managed_memory: bool = setting(k.FLAG, False, "Use managed memory.")
    rmm_async: bool = setting(k.FLAG, False, "Use CUDA's asynchronous allocator.")
    rmm_release_threshold: int | float | None = setting(k.SIZE_OR_SHARE, None, "What the asynchronous allocator keeps.")
    rmm_log_directory: str | None = setting(k.PATH, None, "Folder for RMM's logs.")
    rmm_track_allocations: bool = setting(k.FLAG, False, "Show RMM's allocations in the dashboard.")
    device_memory_limit: int | float | None = setting(
        k.SIZE_OR_SHARE, None, "GPU memory at which a worker spills to the host.", unset="dask-cuda's default"
    )
    enable_cudf_spill: bool = setting(k.FLAG, False, "Let cuDF spill.")
    cudf_spill_stats: int = setting(k.count(0, 2), 0, "Level of cuDF's spilling statistics.")
    log_spilling: bool = setting(k.FLAG, False, "Log each spill between GPU, host and disk.")
    pre_import: tuple[str, ...] = setting(k.NAMES, (), "Modules that each GPU worker imports at start.")
    worker_class: str | None = setting(k.WORD, None, "Worker class, by its dotted name.")
    jit_unspill: bool = setting(k.FLAG, False, "JIT unspilling; needs an older dask-cuda.")
    shared_filesystem: bool | None = setting(k.FLAG, None, "For JIT unspilling; needs an older dask-cuda.")
    explicit_comms: bool = setting(k.FLAG, False, "Shuffle by explicit comms; needs an older dask-cuda.")
    client_pool_size: int = setting(
        k.size(), 256 * MIB, "RMM pool of a scheduler or client that has a GPU, on ucx; 0 for none."
    )
    options: tuple[str, ...] = setting(k.OPTIONS, (), "More options for `dask cuda worker`.")


@dataclass(frozen=True)
class BuildSettings:
    base: str | None = setting(
        k.PATH,
        None,
        "Base system: debootstrap, a docker:// address, oci-archive:FILE or an image file.",
        unset="what works here",
    )
    debian_mirror: str | None = setting(k.WORD, None, "For debootstrap and apt.", unset="this machine's")
    from_: str | None = setting(k.PATH, None, "ibstack image to extend.")
    from_env: str | None = setting(
        k.PATH, None, "Take the versions of this environment: its folder or name, or `active`."
    )
    loosen: bool = setting(
        k.FLAG, False, "Take the newest that fits where a pinned version cannot be had, and list each."
    )
    pip: tuple[str, ...] = setting(k.PATHS, (), "Python packages to add: requirements, or wheel files.")
    requirements: tuple[str, ...] = setting(k.PATHS, (), "pip requirements files to add.")
    conda: tuple[str, ...] = setting(k.LIST, (), "conda-forge packages to add.")
    environment: str | None = setting(k.PATH, None, "A conda environment.yml to add.")
    apt: tuple[str, ...] = setting(k.LIST, (), "Debian packages to add.")
    project: tuple[str, ...] = setting(k.PATHS, (), "Local Python projects to install.")
    python: str | None = setting(k.WORD, None, "Python version, such as 3.13.", unset="the locked one")
    dask: str | None = setting(k.WORD, None, "Dask version.", unset="the locked one")
    cuda: str | None = setting(
        k.choice("12", "13"), None, "Build the GPU image for this CUDA; 12 if --cuda stands alone."
    )
    rapids: str | None = setting(k.WORD, None, "RAPIDS release of the GPU image.", unset="the locked one")
    ofed: str | None = setting(k.PATH, None, "MLNX_OFED or DOCA bundle to take verbs and UCX from.")
