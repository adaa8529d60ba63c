"""Asks `sbatch --test-only`, which queues nothing, where Slurm knows better than its own listings."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ibstack.core.errors import IbstackError
from ibstack.core.planning.limits import find_partition
from ibstack.core.planning.resources import plan_resources
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import SCHEDULER_ID
from ibstack.core.slurm.site import Partition, Site
from ibstack.core.units import MIB
from ibstack.host.slurm.adapter import Slurm

_MEMORY_STEPS = 64


class SbatchTrial(NamedTuple):
    refusal: str = ""
    partition: str = ""
    start: str = ""


def try_sbatch(adapter: Slurm, words: Iterable[str]) -> SbatchTrial:
    """`words` follow sbatch in a job's command. Its script, and the scheduler's job, do not exist yet."""
    options = takewhile(lambda word: word.lstrip("'").startswith("-"), words)
    command = [*adapter.settings.submit_command, "--test-only", *(o for o in options if SCHEDULER_ID not in o)]
    try:
        answer = adapter.run([*command, "--wrap=true"])
    except IbstackError as error:
        return SbatchTrial(error.message)
    found = re.search(r"to start at (\S+) .* in partition (\S+)", answer.stderr + answer.stdout)
    return SbatchTrial("", found[2], found[1].replace("T", " ")) if found else SbatchTrial()


def refine_by_trials(adapter: Slurm, spec: Spec, site: Site) -> Site:
    """The site as it is for this request: where a filter sends the jobs, and how large hidden nodes are."""
    spec = replace(spec, slurm=adapter.settings, check=False, workers=spec.workers or spec.most_workers)
    if site.partitions and (site.has_filter or not _knows_partition(spec, site)):
        site = replace(site, routes=_routes(adapter, spec, site))
    site = _admit_child_accounts(adapter, spec, site)
    with suppress(IbstackError):
        partition = find_partition(site, spec.slurm.partition, "gpu" if spec.gpus_per_node else "cpu")
        if partition and not partition.shapes and partition.mean_memory > jobs.NODE_OVERHEAD and not spec.gpus_per_node:
            site = replace(
                site, partitions=site.partitions | {partition.name: _measured(adapter, spec, site, partition)}
            )
    return site


def _admit_child_accounts(adapter: Slurm, spec: Spec, site: Site) -> Site:
    """From Slurm 23.02, AllowAccounts also admits an account's children, which the listings do not show."""
    for name in spec.all_pools():
        slurm = spec.for_group(name).slurm
        with suppress(IbstackError):
            partition = find_partition(site, slurm.partition, name)
            account = (slurm.account or site.default_account).lower()
            if not (partition and account and partition.allowed_accounts) or account in partition.allowed_accounts:
                continue
            if try_sbatch(adapter, _first_jobs(spec, site).get(name, ())).partition == partition.name:
                opened = replace(partition, allowed_accounts=())
                site = replace(site, partitions=site.partitions | {partition.name: opened})
    return site


def _knows_partition(spec: Spec, site: Site) -> bool:
    if names := spec.slurm.partition:
        return site.partitions.keys() >= set(names.split(","))
    return any(partition.is_default for partition in site.partitions.values())


def _first_jobs(spec: Spec, site: Site) -> dict[str, list[str]]:
    """The options of the scheduler's job, and of the first of each group."""
    planned, skipped = plan_resources(spec, site), len(spec.slurm.submit_command)
    commands = {"scheduler": jobs.sbatch(spec.slurm, planned.scheduler_options, spec.scheduler.options, [])}
    for array in reversed(planned.arrays):
        group = next(group for group in planned.groups if group.name == array.group)
        settings = planned.spec.for_group(group.name).slurm
        commands[group.name] = list(jobs.array_request(settings, Path("/"), "trial", group, array).sbatch)
    return {role: command[skipped:] for role, command in commands.items()}


def _routes(adapter: Slurm, spec: Spec, site: Site) -> dict[str, str]:
    routes: dict[str, str] = {}
    # Jobs that are sized for the wrong partition may be refused, and then the smallest are tried.
    for trial in (spec, replace(spec, workers=1, adapt=None, memory_per_worker=spec.memory_per_worker or 512 * MIB)):
        for role, words in _first_jobs(trial, site).items():
            if role not in routes and (partition := try_sbatch(adapter, words).partition):
                routes[role] = partition
    return routes


def _measured(adapter: Slurm, spec: Spec, site: Site, partition: Partition) -> Partition:
    """A partition's totals include what its nodes reserve."""

    def accepts(cpus: int, memory: int) -> bool:
        one = replace(spec, workers=1, adapt=None, min_workers=None, pools={}, threads=cpus, memory_per_worker=memory)
        return not try_sbatch(adapter, _first_jobs(one, site)["cpu"]).refusal

    step, least = partition.mean_memory // _MEMORY_STEPS // MIB * MIB, 128 * MIB
    if not accepts(1, least):
        return partition
    cpus = _largest(partition.mean_cpus, lambda count: accepts(count, least))
    steps = _largest(_MEMORY_STEPS, lambda count: accepts(cpus, max(count * step - jobs.NODE_OVERHEAD, least)))
    return replace(partition, mean_cpus=cpus, mean_memory=steps * step)


def _largest(most: int, is_accepted: Callable[[int], bool]) -> int:
    least, trial = 1, most
    while least < most:
        least, most = (trial, most) if is_accepted(trial) else (least, trial - 1)
        trial = (least + most + 1) // 2
    return least
