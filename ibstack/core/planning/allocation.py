"""Fits a run to the nodes of the current allocation."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ibstack.core.errors import InputError
from ibstack.core.planning.node_fit import ASSUMED_MEMORY_PER_CPU
from ibstack.core.planning.resources import Resources
from ibstack.core.settings.sections import SchedulerSettings, SlurmSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import NODE_OVERHEAD, Array, Group
from ibstack.core.slurm.site import AllocatedNode, Allocation
from ibstack.core.units import GIB, MIB, format_size, plural

_CLIENT_CPUS, _CLIENT_MEMORY = 1, 2 * GIB
_LEAST_MEMORY = 256 * MIB
_LEAST_SECONDS = 30


def plan_in_allocation(spec: Spec, allocation: Allocation) -> Resources:
    if allocation.seconds_left < _LEAST_SECONDS:
        raise InputError(f"allocation {allocation.job_id} is about to end.", "start another, with more --time.")
    first, *others = [
        replace(node, memory=node.memory or node.cpus * ASSUMED_MEMORY_PER_CPU) for node in allocation.nodes
    ]
    threads = (spec.gpu.cpus_per_worker or spec.threads + 1) if spec.gpus_per_node else spec.threads
    nodes = [_reserve_for_scheduler(first, spec, threads, is_alone=not others), *others]
    fits = [_fit(node, spec, threads) for node in nodes]
    if spec.workers > sum(fits) and not spec.check:  # The scheduler and the client then share the workers' CPUs.
        nodes[0] = replace(nodes[0], cpus=first.cpus)
        fits[0] = _fit(nodes[0], spec, threads)
    if not sum(fits) or spec.workers > sum(fits):
        size = f"{plural(len(nodes), 'node')}, {plural(sum(node.cpus for node in allocation.nodes), 'CPU')}"
        size += f", {format_size(sum(node.memory for node in allocation.nodes))}" if allocation.nodes[0].memory else ""
        raise InputError(
            f"allocation {allocation.job_id} ({size}) has room for {plural(sum(fits), 'worker')}"
            + (f", not {spec.workers:,}." if spec.workers else "."),
            "leave workers out to fill it."
            if sum(fits)
            else "ask Slurm for more, or lower threads or memory_per_worker.",
        )
    shares = [(node.memory - NODE_OVERHEAD) // fit // MIB * MIB for node, fit in zip(nodes, fits, strict=True) if fit]
    workers, gres = spec.workers or sum(fits), "gpu" if spec.gpus_per_node else ""
    group = Group(gres or "cpu", workers, max(fits), threads, spec.memory_per_worker or min(shares), 1, 1, (), gres)
    arrays = _arrays(group, workers, fits, 0)
    room = {node.host: fit * threads for node, fit in zip(nodes, fits, strict=True)}
    notes = (
        ("An allocation's size and time are fixed, so adapt and renew are off.",) if spec.adapt or spec.renew else ()
    )
    # Options for sbatch mean nothing here, and no node has a successor to retire for.
    slurm = replace(spec.slurm, options=(), omit=(), memory_request=SlurmSettings.memory_request)
    spec = replace(
        spec, workers=workers, time=allocation.seconds_left, retire_before=5, adapt=None, renew=False, slurm=slurm
    )
    return Resources(spec, (group,), arrays, spec.time, (), (), notes, room)


def grow_in_allocation(
    room: Mapping[str, int], jobs: Iterable[tuple[str, int]], group: Group, workers: int, first_number: int
) -> tuple[Array, ...]:
    """`jobs` are the hosts and workers of those that are there. Nothing, if so many more do not fit."""
    free = {host: cpus // group.threads for host, cpus in room.items()}
    for host, count in jobs:  # One whose host is not known yet went where there was most room.
        free[host if host in free else max(free, key=free.__getitem__)] -= count
    fits = [max(count, 0) for count in free.values()]
    return _arrays(group, workers, fits, first_number) if workers <= sum(fits) else ()


def _arrays(group: Group, workers: int, fits: list[int], first_number: int) -> tuple[Array, ...]:
    """One a node, since their sizes differ. The largest goes first, so that slurm/unqueued.sh finds room for each."""
    return tuple(Array(first_number + n, group.name, 1, 1, count) for n, count in enumerate(_spread(workers, fits)))


def _reserve_for_scheduler(node: AllocatedNode, spec: Spec, threads: int, *, is_alone: bool) -> AllocatedNode:
    """For the scheduler and the client. On a small node they make do with a part of it."""
    cpus, memory = spec.clients.cpus or _CLIENT_CPUS, spec.clients.memory or _CLIENT_MEMORY
    cpus, memory = cpus + spec.scheduler.cpus, memory + (spec.scheduler.memory or 4 * GIB)
    if spec.scheduler.cpus == SchedulerSettings.cpus and not spec.clients.cpus:
        cpus = min(cpus, node.cpus // 2, max(node.cpus - threads, 0) if is_alone else cpus)
    if not spec.scheduler.memory and not spec.clients.memory:
        memory = min(memory, node.memory // 3)
    return replace(node, cpus=max(node.cpus - cpus, 0), memory=node.memory - memory)


def _fit(node: AllocatedNode, spec: Spec, threads: int) -> int:
    by_memory = max(node.memory - NODE_OVERHEAD, 0) // (spec.memory_per_worker or _LEAST_MEMORY)
    asked = min(spec.gpus_per_node, node.gpus) if spec.gpus_per_node else spec.workers_per_node or node.cpus
    return min(node.cpus // threads, by_memory, asked)


def _spread(workers: int, fits: list[int]) -> list[int]:
    """As evenly as the nodes allow, the largest share first."""
    queue = [(0, -fit) for fit in fits if fit]
    heapq.heapify(queue)
    full: list[int] = []
    for _ in range(workers):
        count, negative_fit = heapq.heappop(queue)
        if count + 1 == -negative_fit:
            full.append(count + 1)
        else:
            heapq.heappush(queue, (count + 1, negative_fit))
    return sorted(full + [count for count, _ in queue if count], reverse=True)
