"""Reads a Site from scontrol, sinfo and sacctmgr."""

import platform
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ibstack.core.errors import IbstackError
from ibstack.core.slurm.commands import slurm_command, user_name
from ibstack.core.slurm.site import Association, NodeShape, Partition, Quota, Site
from ibstack.core.units import MIB, slurm_bytes, slurm_seconds
from ibstack.host.slurm.adapter import Slurm

_NODE_FORMAT = "%R|%c|%m|%D|%G|%f"
_ASSOCIATION_FIELDS = "Account,Partition,QOS,DefaultQOS,MaxJobs,MaxSubmit,MaxWall,GrpTRES,MaxTRES,MaxTRESPerNode"
_RESOURCE_LIMITS = ("GrpTRES", "MaxTRES", "MaxTRESPA", "MaxTRESPerNode", "MaxTRESPU")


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
    for fields in (line.strip().split("|", 5) for line in output.splitlines()):
        if len(fields) == 6 and _number(fields[1]) and _number(fields[3]):
            name, cpus, memory, count, gres, features = fields
            gpus = {kind: int(n) for kind, n in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)}
            shape = NodeShape(
                int(count), _number(cpus) or 0, _number(memory, MIB) or 0, gpus, frozenset(features.split(","))
            )
            shapes.setdefault(name, []).append(shape)
    return shapes


def parse_partitions(output: str, shapes: dict[str, list[NodeShape]], config: dict[str, str]) -> dict[str, Partition]:
    partitions = {}
    for record in output.split("PartitionName=")[1:]:
        name, values = record.split()[0], dict(re.findall(r"(?<!\S)(\w+)=(\S*)", record))
        memory_caps = values if _number(values.get("MaxMemPerNode") or values.get("MaxMemPerCPU")) else config
        partitions[name] = Partition(
            name=name,
            is_default=values.get("Default") == "YES",
            state=values.get("State", "UP"),
            max_time=slurm_seconds(values.get("MaxTime", "")),
            max_nodes=_number(values.get("MaxNodes")),
            min_nodes=_number(values.get("MinNodes")) or 0,
            max_cpus_per_node=_number(values.get("MaxCPUsPerNode")),
            max_memory_per_node=_number(memory_caps.get("MaxMemPerNode"), MIB),
            max_memory_per_cpu=_number(memory_caps.get("MaxMemPerCPU"), MIB),
            whole_nodes=values.get("OverSubscribe") == "EXCLUSIVE" or config.get("SelectType") == "select/linear",
            qos=values.get("QoS", "").replace("N/A", ""),
            nodes=values.get("Nodes", "").replace("(null)", ""),
            shapes=tuple(shapes.get(name, ())),
            mean_cpus=(_number(values.get("TotalCPUs")) or 0) // (_number(values.get("TotalNodes")) or 1),
        )
    return partitions


def _table(output: str) -> list[dict[str, str]]:
    header, *rows = [line.split("|") for line in output.splitlines() if "|" in line] or [[]]
    return [dict(zip((name.replace(" ", "").lower() for name in header), row, strict=False)) for row in rows]


def _resources(row: dict[str, str]) -> dict[str, dict[str, int]]:
    resources: dict[str, dict[str, int]] = {}
    for kind in _RESOURCE_LIMITS:
        for name, _, text in (pair.partition("=") for pair in row.get(kind.lower(), "").split(",")):
            if (amount := slurm_bytes(text) if name == "mem" else _number(text)) is not None:
                resources.setdefault(kind, {})[name] = amount
    return resources


def parse_qos(output: str) -> dict[str, Quota]:
    quotas = {}
    for row in _table(output):
        quotas[row["name"]] = Quota(
            owner=f"QOS {row['name']}",
            max_submitted=_number(row.get("maxsubmitpu")),
            max_running=_number(row.get("maxjobspu")),
            max_time=slurm_seconds(row.get("maxwall", "")),
            resources=_resources(row),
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
                resources=_resources(row),
            ),
        )
        for row in _table(output)
    )


def read_site(adapter: Slurm) -> Site:
    adapter.require()
    settings, user = adapter.settings, user_name()

    def ask(program: Sequence[str], *arguments: str) -> str:
        return adapter.call(slurm_command(program, arguments), attempts=2)

    def ask_if_possible(program: Sequence[str], *arguments: str) -> str:
        try:
            return adapter.call(slurm_command(program, arguments), timeout=10)
        except IbstackError:
            return ""

    with ThreadPoolExecutor() as pool:
        partitions = pool.submit(ask, settings.control_command, "--all", "--oneliner", "show", "partition")
        nodes = pool.submit(
            ask_if_possible, settings.info_command, "--all", "--noheader", "--exact", f"--format={_NODE_FORMAT}"
        )
        config = parse_config(ask(settings.control_command, "show", "config"))
        associations = qos = queued = ""
        if re.search("limits|safe", config.get("AccountingStorageEnforce", "")):
            show = (settings.accounting_command, "--parsable2", "show")
            associations = ask_if_possible(*show, "assoc", f"user={user}", f"format={_ASSOCIATION_FIELDS}")
            qos = ask_if_possible(*show, "qos")
            queued = ask_if_possible(settings.queue_command, "--noheader", "--array", f"--user={user}", "--format=%i")
    known = parse_partitions(partitions.result(), parse_shapes(nodes.result()), config)
    wanted = settings.partition.split(",") if settings.partition else [p.name for p in known.values() if p.is_default]
    hosts = ",".join(known[name].nodes for name in wanted if name in known and known[name].nodes)
    described = hosts and ask_if_possible(settings.control_command, "--oneliner", "show", "node", hosts)
    return Site(
        partitions=known,
        array_limit=array_limit(config),
        max_jobs=_number(config.get("MaxJobCount")),
        associations=parse_associations(associations),
        qos=parse_qos(qos),
        queued_jobs=len(queued.split()),
        architectures=tuple(sorted(set(re.findall(r"\bArch=(\w+)", described)))) or (platform.machine(),),
    )
