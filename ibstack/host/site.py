"""What the cluster offers and allows, from scontrol, sinfo and sacctmgr."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ibstack.core import slurm
from ibstack.core.errors import IbstackError
from ibstack.core.units import MIB, slurm_seconds
from ibstack.host.slurm import Slurm

_NODE_FORMAT = "%R|%c|%m|%D|%G|%f"
_ASSOCIATION_FIELDS = "Account,Partition,QOS,DefaultQOS,MaxJobs,MaxSubmit,MaxWall"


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
    shapes: tuple[NodeShape, ...] = ()


@dataclass(frozen=True)
class Quota:
    """The limits of one association or QOS."""

    owner: str
    max_submitted: int | None = None
    max_running: int | None = None
    max_time: int | None = None
    max_cpus: int | None = None
    max_nodes: int | None = None
    max_gpus: int | None = None
    overrides_partition_time: bool = False
    overrides_partition_qos: bool = False


@dataclass(frozen=True)
class Association:
    account: str
    partition: str
    default_qos: str
    quota: Quota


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


def _number(text: str | None, factor: int = 1) -> int | None:
    digits = (text or "").rstrip("+")
    return int(digits) * factor if digits.isdigit() else None


def parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", output))


def array_limit(config: dict[str, str]) -> int:
    size = _number(config.get("MaxArraySize"))
    tasks = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return min([1001 if size is None else size, *map(int, tasks)])


def parse_shapes(output: str) -> dict[str, list[NodeShape]]:
    shapes: dict[str, list[NodeShape]] = {}
    for fields in (line.strip().split("|") for line in output.splitlines()):
        if len(fields) == 6 and _number(fields[1]) and _number(fields[3]):
            name, cpus, memory, count, gres, features = fields
            gpus = {kind: int(n) for kind, n in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)}
            shape = NodeShape(
                int(count),
                _number(cpus) or 0,
                _number(memory, MIB) or 0,
                gpus,
                frozenset(features.split(",")),
            )
            shapes.setdefault(name, []).append(shape)
    return shapes


def parse_partitions(output: str, shapes: dict[str, list[NodeShape]], config: dict[str, str]) -> dict[str, Partition]:
    partitions = {}
    for record in output.split("PartitionName=")[1:]:
        name, values = record.split()[0], dict(re.findall(r"(?<!\S)(\w+)=(\S*)", record))
        partitions[name] = Partition(
            name=name,
            is_default=values.get("Default") == "YES",
            state=values.get("State", "UP"),
            max_time=slurm_seconds(values.get("MaxTime", "")),
            max_nodes=_number(values.get("MaxNodes")),
            min_nodes=_number(values.get("MinNodes")) or 0,
            max_cpus_per_node=_number(values.get("MaxCPUsPerNode")),
            max_memory_per_node=_number(values.get("MaxMemPerNode"), MIB) or _number(config.get("MaxMemPerNode"), MIB),
            max_memory_per_cpu=_number(values.get("MaxMemPerCPU"), MIB) or _number(config.get("MaxMemPerCPU"), MIB),
            whole_nodes=values.get("OverSubscribe") == "EXCLUSIVE" or config.get("SelectType") == "select/linear",
            qos=values.get("QoS", "").replace("N/A", ""),
            shapes=tuple(shapes.get(name, ())),
        )
    return partitions


def _table(output: str) -> list[dict[str, str]]:
    header, *rows = [line.split("|") for line in output.splitlines() if "|" in line] or [[]]
    return [dict(zip((name.replace(" ", "").lower() for name in header), row, strict=False)) for row in rows]


def parse_qos(output: str) -> dict[str, Quota]:
    quotas = {}
    for row in _table(output):
        per_user = dict(re.findall(r"([\w/]+)=(\w+)", row.get("maxtrespu", "")))
        quotas[row["name"]] = Quota(
            owner=f"QOS {row['name']}",
            max_submitted=_number(row.get("maxsubmitpu")),
            max_running=_number(row.get("maxjobspu")),
            max_time=slurm_seconds(row.get("maxwall", "")),
            max_cpus=_number(per_user.get("cpu")),
            max_nodes=_number(per_user.get("node")),
            max_gpus=_number(per_user.get("gres/gpu")),
            overrides_partition_time="PartitionTimeLimit" in row.get("flags", ""),
            overrides_partition_qos="OverPartQOS" in row.get("flags", ""),
        )
    return quotas


def parse_associations(output: str) -> tuple[Association, ...]:
    return tuple(
        Association(
            row["account"],
            row.get("partition", ""),
            row.get("defqos") or ("" if "," in row.get("qos", "") else row.get("qos", "")),
            Quota(
                owner=f"account {row['account']}",
                max_submitted=_number(row.get("maxsubmit")),
                max_running=_number(row.get("maxjobs")),
                max_time=slurm_seconds(row.get("maxwall", "")),
            ),
        )
        for row in _table(output)
    )


def read_site(adapter: Slurm) -> Site:
    settings, user = adapter.settings, slurm.user_name()

    def ask(program: Sequence[str], *arguments: str) -> str:
        return adapter.call(slurm.command(program, arguments), attempts=2)

    def ask_accounting(program: Sequence[str], *arguments: str) -> str:
        try:
            return adapter.call(slurm.command(program, arguments), timeout=10)
        except IbstackError:
            return ""

    with ThreadPoolExecutor() as pool:
        partitions = pool.submit(ask, settings.control_command, "--all", "--oneliner", "show", "partition")
        nodes = pool.submit(ask, settings.info_command, "--all", "--noheader", "--exact", f"--format={_NODE_FORMAT}")
        config = parse_config(ask(settings.control_command, "show", "config"))
        associations = qos = queued = ""
        if re.search("limits|safe", config.get("AccountingStorageEnforce", "")):
            show = (settings.accounting_command, "--parsable2", "show")
            associations = ask_accounting(*show, "assoc", f"user={user}", f"format={_ASSOCIATION_FIELDS}")
            qos = ask_accounting(*show, "qos")
            queued = ask_accounting(settings.queue_command, "--noheader", "--array", f"--user={user}", "--format=%i")
    return Site(
        partitions=parse_partitions(partitions.result(), parse_shapes(nodes.result()), config),
        array_limit=array_limit(config),
        max_jobs=_number(config.get("MaxJobCount")),
        associations=parse_associations(associations),
        qos=parse_qos(qos),
        queued_jobs=len(queued.split()),
    )
