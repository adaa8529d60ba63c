"""Which cores and which RDMA port go with each GPU of a node."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ibstack.core.fabric.ports import SYSFS, Port, nearest_ports, parse_cpu_list
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.files import read_line
from ibstack.runtime.gpu.devices import Gpu


@dataclass(frozen=True)
class GpuPlacement:
    gpu: Gpu
    cpus: frozenset[int]
    variables: dict[str, str]
    """The worker's UCX variables."""
    note: str = ""


def place_gpu_workers(
    gpus: Sequence[Gpu], policy: UcxPolicy, interface: str, allowed: Collection[int], cpus: int, sysfs: Path = SYSFS
) -> list[GpuPlacement]:
    """`allowed` is Slurm's CPU set, and `cpus` the number that it granted for each worker."""
    places = [(sysfs / "bus/pci/devices" / (gpu.bus or "unknown")).resolve() for gpu in gpus]
    near = [parse_cpu_list(read_line(place / "local_cpulist")) for place in places]
    users: Counter[str] = Counter()
    placements = []
    for gpu, place, cores in zip(gpus, places, near, strict=True):
        ports = _nearest(policy.ports, place, cores, users)
        if policy.spec.ucx.rdmacm:  # it connects through the port that has the worker's address
            ports += [port for port in policy.ports if interface in port.interfaces and port not in ports]
        variables = replace(policy, ports=tuple(ports)).variables(interface, gpu=True)
        # dask-cuda would ask for all cores near the GPU, and fail where Slurm granted none of them.
        ours, note = cores.intersection(allowed), ""
        if len(ours) < min(cpus * near.count(cores), len(allowed)):
            ours = frozenset(allowed)
            if cores:
                note = (
                    "Slurm granted too few cores near a GPU, so its worker uses far ones and copies may be slower; "
                    "--gres-flags=enforce-binding in slurm.options asks for near ones."
                )
        placements.append(GpuPlacement(gpu, ours, variables, note))
    return placements


def _nearest(ports: Sequence[Port], gpu: Path, cores: Collection[int], users: Counter[str]) -> list[Port]:
    """The port with the most PCI bridges in common, else one of the same socket; of equals, the least used."""

    def bridges_shared(port: Port) -> int:
        card = (port.path.parent.parent / "device").resolve()
        return sum(":" in part for part in Path(os.path.commonpath([gpu, card])).parts)

    if not ports:
        return []
    best = min(nearest_ports(ports, cores), key=lambda port: (-bridges_shared(port), users[port.name]))
    users[best.name] += 1
    return [best]
