"""Holds a request against the limits of partitions, accounts and QOS, and names the one that it is over."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import Group
from ibstack.core.slurm.site import Partition, Quota, Site
from ibstack.core.units import format_duration, format_size, plural

_NOUNS = {"cpu": "CPU", "node": "node", "gres/gpu": "GPU"}
# Slurm's name, the Quota's, and the jobs that are counted against it. Those that run now may have ended by then.
_JOB_LIMITS = {
    "MaxSubmitJobs": ("max_submitted", "submitted"),
    "MaxSubmitJobsPerAccount": ("max_submitted_in_account", "submitted_in_account"),
    "MaxJobs": ("max_running", ""),
    "MaxJobsPerAccount": ("max_running_in_account", ""),
}


class Limit(NamedTuple):
    value: int
    owner: str


def find_partition(site: Site, names: str | None, role: str) -> Partition | None:
    """Of several, the one that the site has chosen for the role, or else the first."""
    if role in site.routes:
        return site.partitions.get(site.routes[role])
    if not site.partitions:
        return None
    for name in names.split(",") if names else ():
        if name not in site.partitions:
            raise InputError(f"there is no partition {name}.", suggest(name, site.partitions, "partitions"))
    default = next((partition for partition in site.partitions.values() if partition.is_default), None)
    partition = site.partitions[site.choices.get(role) or names.split(",")[0]] if names else default
    if not partition:
        raise InputError("this cluster has no default partition.", f"give --partition: {', '.join(site.partitions)}.")
    if partition.state in ("DRAIN", "INACTIVE"):
        raise InputError(f"partition {partition.name} takes no jobs: it is {partition.state}.", "choose another.")
    return partition


def check_access(site: Site, partition: Partition, account: str | None, qos: str | None) -> None:
    """Slurm may accept a job that the partition is closed to, and leave it pending."""
    account = account or site.default_account
    qos = qos or site.default_qos(partition.name, account)
    for kind, name, allowed, denied in (
        ("account", account, partition.allowed_accounts, partition.denied_accounts),
        ("qos", qos, partition.allowed_qos, partition.denied_qos),
    ):
        noun = "QOS" if kind == "qos" else kind
        if name and allowed and name.lower() not in allowed:
            raise InputError(
                f"partition {partition.name} does not take {noun} {name}: it allows {', '.join(allowed)}.",
                f"give one of those with --{kind}, or choose another partition.",
            )
        if name and not allowed and name.lower() in denied:
            raise InputError(
                f"partition {partition.name} does not take {noun} {name}.",
                f"give another with --{kind} or --partition.",
            )


def _first(quotas: list[Quota], name: str) -> Limit | None:
    return next((Limit(getattr(q, name), q.owner) for q in quotas if getattr(q, name) is not None), None)


def time_limit(spec: Spec, partition: Partition | None, quotas: list[Quota]) -> Limit | None:
    limits = [_first(quotas, "max_time")]
    # A reservation, like some QOS, may run past the partition's limit.
    exempt = spec.slurm.reservation or any(quota.overrides_partition_time for quota in quotas)
    if partition and partition.max_time and not exempt:
        limits.append(Limit(partition.max_time, f"partition {partition.name}"))
    return min(filter(None, limits), default=None)


def check_time(key: str, seconds: int, limit: Limit | None) -> None:
    if limit and seconds > limit.value:
        raise InputError(
            f"{key} is {format_duration(seconds)}, but {limit.owner} allows {format_duration(limit.value)}.",
            f"lower {key}, or choose another partition. With renew, a run outlasts its worker jobs.",
        )


def check_resources(
    quotas: list[Quota], kinds: tuple[str, ...], who: str, demand: Mapping[str, int], hint: str
) -> None:
    """`kinds` are sacctmgr's names of limits, and `demand` is by its names of resources."""
    for kind in kinds:
        for resource, amount in demand.items():
            quota = next((quota for quota in quotas if resource in quota.resources.get(kind, {})), None)
            if quota and amount > (most := quota.resources[kind][resource]):
                need, allowed = (
                    format_size(n) if resource == "mem" else plural(n, _NOUNS[resource]) for n in (amount, most)
                )
                raise InputError(f"{who} {need}, but {quota.owner} allows {allowed} ({kind}).", hint)


def job_limit(site: Site, quotas: list[Quota], other_jobs: int) -> Limit | None:
    """How many worker jobs there can be, beside `other_jobs` of the same run. Each array task counts."""
    limits = [Limit(site.max_jobs - other_jobs, "the cluster's MaxJobCount")] if site.max_jobs else []
    for name, (attribute, counted) in _JOB_LIMITS.items():
        if quota := next((quota for quota in quotas if getattr(quota, attribute) is not None), None):
            most, taken = getattr(quota, attribute), getattr(quota, counted) if counted else 0
            limits.append(Limit(most - other_jobs - taken, f"{name} of {quota.owner}, {most},"))
    return min(limits, default=None)


def nodes_per_job(
    group: Group, workers: int, asked: int | None, partition: Partition | None, limit: Limit | None
) -> int:
    """The fewest with which the jobs of this many workers keep to the job limit, MinNodes and MaxNodes."""
    nodes = max(math.ceil(workers / group.workers_per_node), 1)
    least, most = (partition.min_nodes, partition.max_nodes or nodes) if partition else (1, nodes)
    allowed = limit.value if limit else nodes
    width = asked or max(math.ceil(nodes / max(allowed, 1)), least, group.nodes_per_job)
    while True:
        arrays = jobs.split(replace(group, nodes_per_job=width), workers, 0)
        count, narrowest = sum(a.tasks for a in arrays), min((a.nodes_per_task for a in arrays), default=least)
        if asked or width >= nodes or (count <= allowed and narrowest >= least):
            break
        width += 1
    if limit and count > allowed:
        raise InputError(
            f"the workers need {plural(count, 'job')}, but {limit.owner} leaves room for {max(allowed, 0)}.",
            ("leave nodes_per_job unset, or wait" if asked else "wait") + " for your other jobs to end.",
        )
    if partition and min(width, nodes) > most:
        cause = f", as {limit.owner} leaves room for {plural(allowed, 'job')}" if limit and not asked else ""
        raise InputError(
            f"a job would have {min(width, nodes)} nodes{cause}, but partition {partition.name} allows {most} (MaxNodes).",
            "lower nodes_per_job." if asked else "ask for fewer workers.",
        )
    if partition and narrowest < least:
        raise InputError(
            f"a job would have {plural(narrowest, 'node')}, but partition {partition.name} needs {least} (MinNodes).",
            "change nodes_per_job, ask for more workers, or choose another partition.",
        )
    return width
