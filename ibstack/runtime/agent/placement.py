"""Which cores each worker of a node gets."""

from collections.abc import Collection
from pathlib import Path

from ibstack.core.fabric.ports import SYSFS
from ibstack.core.files import read_line


def place(workers: int, allowed: Collection[int], granted: int, sysfs: Path = SYSFS) -> list[frozenset[int]]:
    """An equal share of the `allowed` CPUs for each worker, or empty sets where pinning would do harm.

    That is so with more workers than CPUs, and with a mask wider than the `granted` CPUs: Slurm is then not
    binding jobs, and another job's workers would pick the very same cores.
    """
    if not workers <= len(allowed) <= granted:
        return [frozenset()] * workers
    ordered = sorted(allowed, key=lambda cpu: _position(sysfs, cpu))
    bounds = [len(ordered) * slot // workers for slot in range(workers + 1)]
    return [frozenset(ordered[bounds[slot] : bounds[slot + 1]]) for slot in range(workers)]


def _position(sysfs: Path, cpu: int) -> tuple[int, ...]:
    """Orders CPUs so that a worker's share a core, then a socket."""
    topology = sysfs / f"devices/system/cpu/cpu{cpu}/topology"
    return (*(int(read_line(topology / name) or 0) for name in ("physical_package_id", "core_id")), cpu)
