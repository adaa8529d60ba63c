"""The file that `ibstack init` writes: short, commented, and fitted to what the cluster reports."""

import os
from pathlib import Path

import yaml

from ibstack.core.errors import IbstackError
from ibstack.core.planning.limits import time_limit
from ibstack.core.settings.spec import SETTINGS_FORMAT, Spec
from ibstack.core.slurm.site import Partition, Site
from ibstack.core.units import format_duration, format_size, plural
from ibstack.host.settings import layers
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.site_reader import read_site

_MOST_WORKERS = 32
_MOST_NAMES = 8


def starter_file() -> tuple[str, list[str]]:
    """Its text, and remarks for the user."""
    spec = layers.load(config=Path(os.devnull)).spec  # the file that it replaces may be broken
    try:
        return describe(spec, read_site(Slurm(spec.slurm))), []
    except IbstackError as error:
        return describe(spec, Site()), [f"Note: the file is not fitted to a cluster: {error.message}"]


def describe(spec: Spec, site: Site) -> str:
    partition = _first_choice(spec, site)
    accounts = sorted({association.account for association in site.associations})
    account = spec.slurm.account or (accounts[0] if len(accounts) == 1 else None)
    limit = time_limit(spec, partition, site.quotas(partition, account, spec.slurm.qos))
    node = max(partition.shapes, key=lambda shape: shape.count) if partition and partition.shapes else None
    # Half a node at most, so that the first run starts soon and fits beside its scheduler.
    workers = max(min(node.cpus // spec.threads // 2, _MOST_WORKERS), 1) if node else 4
    rows = [
        (f"format: {SETTINGS_FORMAT}", ""),
        (f"workers: {workers}", "exactly this many processes"),
        (f"threads: {spec.threads}", "of each worker" + (f"; a node has {plural(node.cpus, 'CPU')}" if node else "")),
        (
            "# memory_per_worker: 2GB",
            "default: its CPUs' share of " + (f"the node's {format_size(node.memory)}" if node else "the node"),
        ),
        (
            f"time: {format_duration(min(spec.time, limit.value) if limit else spec.time)}",
            f"{limit.owner} allows {format_duration(limit.value)}" if limit else "such as 90m, 12:00:00 or 2d",
        ),
        *_gpu_rows(max((sum(shape.gpus.values()) for shape in partition.shapes), default=0) if partition else 0),
        ("slurm:", ""),
        _choice("partition", partition.name if partition else None, list(site.partitions)),
        _choice("account", account, accounts),
        ("# bind: [/scratch, /project]", "data folders that the workers need"),
        ("# prologue: module load apptainer", "bash that each job runs first"),
    ]
    lines = [f"{setting:<35} # {remark}" if remark else setting for setting, remark in rows]
    return "\n".join(
        ["# ibstack's settings for this folder. Flags beat them; `ibstack config --all` lists all.", *lines, ""]
    )


def _gpu_rows(gpus: int) -> list[tuple[str, str]]:
    rows = [
        (f"# gpus_per_node: {gpus}", "for GPU workers, one a GPU"),
        ("protocol: tls-ucx", "keeps other users out, which ucx, the default with GPUs, does not"),
    ]
    return rows if gpus else []


def _first_choice(spec: Spec, site: Site) -> Partition | None:
    usable = [partition for partition in site.partitions.values() if partition.state == "UP"]
    named = (spec.slurm.partition or "").split(",")[0]

    def merit(partition: Partition) -> tuple[bool, bool, int]:
        cpu_nodes = sum(shape.count for shape in partition.shapes if not shape.gpus)
        return partition.name == named, partition.is_default, cpu_nodes

    return max(usable, key=merit, default=None)


def _choice(key: str, value: str | None, known: list[str]) -> tuple[str, str]:
    others = [name for name in known if name != value]
    listing = ", ".join(others[:_MOST_NAMES]) + (", ..." if len(others) > _MOST_NAMES else "")
    setting = yaml.safe_dump({key: value}, allow_unicode=True).strip() if value else f"# {key}: NAME"
    return f"  {setting}", f"{'or' if value else 'one of'} {listing}" if others else ""
