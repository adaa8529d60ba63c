"""Reads a Site from Slurm's answers."""

import platform
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ibstack.core.slurm.site import Association, NodeShape, Partition, QueuedGroup, Quota, Site
from ibstack.core.units import MIB, slurm_bytes, slurm_seconds
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.allocation_reader import count_ids
from ibstack.host.slurm.raw_output import SlurmOutput, parse_config, read_slurm_output

_RESOURCE_LIMITS = ("GrpTRES", "MaxTRES", "MaxTRESPA", "MaxTRESPerNode", "MaxTRESPU")


def _number(text: str | None, factor: int = 1) -> int | None:
    digits = (text or "").rstrip("+")
    return int(digits) * factor if digits.isdigit() else None


def parse_records(output: str, first_key: str) -> list[dict[str, str]]:
    """Of `scontrol show`. Of a key that stands twice the first counts, since free text comes last."""
    records = re.split(rf"(?m)^(?={first_key}=)", output)
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", text)[::-1]) for text in records if text.startswith(f"{first_key}=")]


def _amounts(tres: str) -> dict[str, int]:
    pairs = (pair.partition("=") for pair in tres.split(","))
    amounts = {name: slurm_bytes(text) if name == "mem" else _number(text) for name, _, text in pairs}
    return {name: amount for name, amount in amounts.items() if amount is not None}


def _names(listed: str) -> tuple[str, ...]:
    return () if listed in ("", "ALL", "(null)") else tuple(listed.lower().split(","))


def _gpus(gres: str) -> dict[str, int]:
    return {kind: int(n) for kind, n in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)}


def array_limit(config: dict[str, str]) -> int:
    size = _number(config.get("MaxArraySize"))
    tasks = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return min([1001 if size is None else size, *map(int, tasks)])


def parse_shapes(output: str) -> dict[str, list[NodeShape]]:
    shapes: dict[str, list[NodeShape]] = {}
    for fields in (line.strip().split("|", 5) for line in output.splitlines()):
        if len(fields) == 6 and _number(fields[1]) and _number(fields[3]):
            name, cpus, memory, count, gres, features = fields
            shape = NodeShape(
                int(count), _number(cpus) or 0, _number(memory, MIB) or 0, _gpus(gres), frozenset(features.split(","))
            )
            shapes.setdefault(name, []).append(shape)
    return shapes


def _shape_of(node: dict[str, str]) -> NodeShape:
    def number(key: str) -> int:
        return _number(node.get(key)) or 0

    # A site may count cores as CPUs, whatever threads they have.
    per_core = max(number("CPUTot") // max(number("Sockets") * number("CoresPerSocket"), 1), 1)
    reserved = number("CoreSpecCount") * per_core or (count_ids(node["CPUSpecList"]) if "CPUSpecList" in node else 0)
    cpus, memory = number("CPUEfctv") or number("CPUTot") - reserved, number("RealMemory") - number("MemSpecLimit")
    features = frozenset(node.get("AvailableFeatures", "").split(","))
    return NodeShape(1, cpus, memory * MIB, _gpus(node.get("Gres", "")), features, per_core)


def shapes_of_nodes(nodes: list[dict[str, str]]) -> dict[str, list[NodeShape]]:
    alike: dict[str, dict[str, NodeShape]] = {}
    for node in nodes:
        shape = _shape_of(node)
        for name in filter(None, node.get("Partitions", "").split(",")) if shape.cpus else ():
            same = alike.setdefault(name, {}).get(key := repr(shape))
            alike[name][key] = replace(same, count=same.count + 1) if same else shape
    return {name: list(shapes.values()) for name, shapes in alike.items()}


def parse_partitions(output: str, shapes: dict[str, list[NodeShape]], config: dict[str, str]) -> dict[str, Partition]:
    partitions = {}
    for values in parse_records(output, "PartitionName"):
        name, totals = values["PartitionName"], _amounts(values.get("TRES", ""))
        memory_caps = values if _number(values.get("MaxMemPerNode") or values.get("MaxMemPerCPU")) else config
        defaults = values if _number(values.get("DefMemPerNode") or values.get("DefMemPerCPU")) else config
        is_exclusive = values.get("OverSubscribe") == "EXCLUSIVE" or values.get("Exclusive") in ("NODE", "TOPO")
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
            whole_nodes=is_exclusive
            or values.get("ExclusiveTopo") == "YES"
            or config.get("SelectType") == "select/linear",
            qos=values.get("QoS", "").replace("N/A", ""),
            nodes=values.get("Nodes", "").replace("(null)", ""),
            shapes=tuple(shapes.get(name, ())),
            mean_cpus=(_number(values.get("TotalCPUs")) or 0) // (_number(values.get("TotalNodes")) or 1),
            mean_memory=totals.get("mem", 0) // (_number(values.get("TotalNodes")) or 1),
            default_memory_per_cpu=_number(defaults.get("DefMemPerCPU"), MIB),
            default_memory_per_node=_number(defaults.get("DefMemPerNode"), MIB),
            totals=totals,
            allowed_accounts=_names(values.get("AllowAccounts", "")),
            allowed_qos=_names(values.get("AllowQos", "")),
            denied_accounts=_names(values.get("DenyAccounts", "")),
            denied_qos=_names(values.get("DenyQos", "")),
        )
    return partitions


def parse_table(output: str) -> list[dict[str, str]]:
    """Of sacctmgr, by the columns' names in lower case."""
    start = re.search(r"(?m)^(Name|Account)\|", output)
    header, *rows = [line.split("|") for line in output[start.start() :].splitlines()] if start else [[]]
    names = [name.replace(" ", "").lower() for name in header]
    return [dict(zip(names, row, strict=False)) for row in rows if len(row) > 1]


def _resources(row: dict[str, str]) -> dict[str, dict[str, int]]:
    return {kind: amounts for kind in _RESOURCE_LIMITS if (amounts := _amounts(row.get(kind.lower(), "")))}


def parse_qos(output: str) -> dict[str, Quota]:
    quotas = {}
    for row in parse_table(output):
        quotas[row["name"]] = Quota(
            owner=f"QOS {row['name']}",
            max_submitted=_number(row.get("maxsubmitpu")),
            max_running=_number(row.get("maxjobspu")),
            max_time=slurm_seconds(row.get("maxwall", "")),
            resources=_resources(row),
            overrides_partition_time="PartitionTimeLimit" in row.get("flags", ""),
            overrides_partition_qos="OverPartQOS" in row.get("flags", ""),
            max_submitted_in_account=_number(row.get("maxsubmitpa")),
            max_running_in_account=_number(row.get("maxjobspa")),
            is_relative="Relative" in row.get("flags", ""),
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
        for row in parse_table(output)
    )


def _queued(output: str) -> tuple[QueuedGroup, ...]:
    rows = (line.split("|") for line in output.splitlines())
    return tuple(QueuedGroup(int(count), qos, account, tuple(names.split(","))) for count, qos, account, names in rows)


def site_of(answers: SlurmOutput, partition_names: str | None) -> Site:
    config, nodes = parse_config(answers.config), parse_records(answers.nodes, "NodeName")
    known = parse_partitions(answers.partitions, parse_shapes(answers.shapes) | shapes_of_nodes(nodes), config)
    wanted = set(partition_names.split(",") if partition_names else (p.name for p in known.values() if p.is_default))
    architectures = {node.get("Arch") for node in nodes if wanted.intersection(node.get("Partitions", "").split(","))}
    totals = Counter({"node": len(nodes)})
    for node in nodes:
        totals.update(_amounts(node.get("CfgTRES", "")))
    defaults = {row["account"] for row in parse_table(answers.default_account)}
    return Site(
        partitions=known,
        array_limit=array_limit(config),
        max_jobs=_number(config.get("MaxJobCount")),
        associations=parse_associations(answers.associations),
        qos=parse_qos(answers.qos),
        queued=_queued(answers.queue),
        default_account=defaults.pop() if len(defaults) == 1 else "",
        name=config.get("ClusterName", ""),
        has_filter=any(config.get(key, "(null)") != "(null)" for key in ("JobSubmitPlugins", "CliFilterPlugins")),
        totals=dict(+totals),
        architectures=tuple(sorted(filter(None, architectures))) or (platform.machine(),),
    )


def read_site(adapter: Slurm, own_jobs: Collection[str] = ()) -> Site:
    return site_of(read_slurm_output(adapter, own_jobs), adapter.settings.partition)
