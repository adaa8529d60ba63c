"""Findings about a node that sysfs, /dev and the process's limits can tell. `doctor` prints them; jobs stop at a failure."""

import errno
import os
import re
import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import SYSFS, Port
from ibstack.core.fabric.rdma_resources import MOST_QUEUE_PAIRS, has_too_many_peers_for_rc
from ibstack.core.files import read_line
from ibstack.core.settings.spec import Spec
from ibstack.core.units import MIB, format_size

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"
RDMA_OFF = "or run with --rdma off."
# With 64 MiB, UCX starts and then hangs.
LEAST_LOCKED_MEMORY = 256 * MIB
_CAP_IPC_LOCK = 14
_DEFAULT_MAP_COUNT = 65530
_WORKERS_FOR_DEFAULT_MAP_COUNT = 500


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str
    hint: str = ""


def attempt(name: str, check: Callable[[], str]) -> Check:
    """`check` returns what it found, or raises."""
    try:
        return Check(name, OK, check())
    except IbstackError as error:
        return Check(name, FAILED, error.message, error.hint)


def open_devices(ports: Sequence[Port], sysfs: Path = SYSFS, folder: Path = Path("/dev/infiniband")) -> str:
    """sysfs lists a device whether or not a container can open it."""
    owners = {read_line(path / "ibdev"): path.name for path in sysfs.glob("class/infiniband_verbs/uverbs*")}
    for device in dict.fromkeys(port.device for port in ports):
        if device not in owners:
            raise IbstackError(
                f"{device} has no verbs interface.", f"ask your administrator to load the ib_uverbs module, {RDMA_OFF}"
            )
        try:
            os.close(os.open(folder / owners[device], os.O_RDWR))
        except OSError as error:
            raise _unopenable(device, folder / owners[device], error) from error
    return f"{', '.join(dict.fromkeys(str(folder / owners[port.device]) for port in ports))} can be opened"


def _unopenable(device: str, node: Path, error: OSError) -> IbstackError:
    if error.errno == errno.ENOENT:
        return IbstackError(
            f"{device} is active, but {node} is hidden from the container.",
            f"with --contain, add --bind {node.parent}. If the site's Apptainer has `mount dev = minimal`, set contain: true.",
        )
    if os.statvfs(node).f_flag & os.ST_NODEV:
        return IbstackError(
            f"{node} is mounted nodev, so {device} is listed but cannot be opened.",
            f"without --contain, do not bind {node.parent}: look in --bind, APPTAINER_BIND and the site's bind paths.",
        )
    return IbstackError(
        f"{node} cannot be opened: {error.strerror}.",
        f"ask your administrator whether its mode or Slurm's device cgroup shuts you out, {RDMA_OFF}",
    )


def _may_lock_without_limit() -> bool:
    """A capability counts only outside user namespaces."""
    effective = re.search(r"CapEff:\s*(\w+)", read_line(Path("/proc/self/status")))
    in_first_namespace = read_line(Path("/proc/self/uid_map")).split() == ["0", "0", "4294967295"]
    return in_first_namespace and effective is not None and bool(int(effective[1], 16) >> _CAP_IPC_LOCK & 1)


def locked_memory(spec: Spec, ports: Sequence[Port]) -> Check:
    """Checks the hard limit, since every role raises its soft limit to that."""
    name, limit = "locked memory", resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if limit == resource.RLIM_INFINITY or _may_lock_without_limit():
        return Check(name, OK, "unlimited")
    fix = "ask your administrator to set LimitMEMLOCK=infinity for slurmd and PropagateResourceLimitsExcept=MEMLOCK"
    if ports and limit < LEAST_LOCKED_MEMORY:
        problem = (
            f"the node has RDMA ({ports[0].name}) but may lock only {format_size(limit)} of memory, so UCX would hang."
        )
        return Check(name, FAILED, problem, f"{fix}, {RDMA_OFF}")
    if ports and limit < (spec.memory_per_worker or 2**33):
        return Check(
            name, WARNING, f"A process may lock only {format_size(limit)}, so larger transfers can fail.", f"{fix}."
        )
    return Check(name, OK, format_size(limit))


def map_count(spec: Spec, ports: Sequence[Port], setting: Path = Path("/proc/sys/vm/max_map_count")) -> Check:
    """Each region that is registered with the device can split a mapping in three."""
    name, limit = "memory mappings", int(read_line(setting) or 0)
    if ports and 0 < limit <= _DEFAULT_MAP_COUNT and spec.most_workers > _WORKERS_FOR_DEFAULT_MAP_COUNT:
        return Check(
            name,
            WARNING,
            f"vm.max_map_count is {limit:,}, which RDMA among {spec.most_workers:,} workers can use up.",
            "if registration fails with out of memory, have it raised, or set UCX_IB_FORK_INIT: n under ucx.env.",
        )
    return Check(name, OK, f"vm.max_map_count is {limit:,}")


def queue_pairs(spec: Spec, ports: Sequence[Port]) -> Check:
    name = "queue pairs"
    if not ports or "UCX_TLS" in spec.ucx.env:
        return Check(name, OK, "as UCX_TLS says" if ports else "none without RDMA")
    if all(port.may_have_dc for port in ports):
        return Check(name, OK, "a few for all peers, if the adapter offers DC")
    if not has_too_many_peers_for_rc(spec):
        return Check(name, OK, "one for each peer, since the adapter has no DC")
    return Check(
        name,
        WARNING,
        f"{ports[0].device} has no DC, so {spec.most_workers:,} workers may need over {MOST_QUEUE_PAIRS:,} queue pairs on a node.",
        "use fewer workers with more threads, or set UCX_TLS: ud,sm,self under ucx.env.",
    )


def open_files(spec: Spec) -> Check:
    """The scheduler holds two connections to each worker, and more while it gathers."""
    name, limit, needed = "open files", resource.getrlimit(resource.RLIMIT_NOFILE)[1], 3 * spec.most_workers + 256
    if limit != resource.RLIM_INFINITY and limit < needed:
        return Check(
            name,
            FAILED if limit < 2 * spec.most_workers + 64 else WARNING,
            f"A process may open {limit:,} files, and a scheduler with {spec.most_workers:,} workers needs about {needed:,}.",
            "ask your administrator to raise LimitNOFILE for slurmd, or use fewer workers with more threads.",
        )
    return Check(name, OK, "unlimited" if limit == resource.RLIM_INFINITY else f"{limit:,}")
