"""The GPU workers in `ibstack status`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ibstack.cli.output import table
from ibstack.core.units import format_size

if TYPE_CHECKING:
    from ibstack.core.run.files import GpuWorker
    from ibstack.host.runs.status import Status

_HEADINGS = ("WORKER", "NODE", "GPU", "MEMORY", "SPILLS AT", "RMM", "SENDS FROM", "UCX_TLS", "UCX_NET_DEVICES")


def gpu_table(status: Status) -> str:
    rows = [_row(node.host, worker) for node in status.nodes for worker in node.gpu_workers]
    return table([_HEADINGS, *rows]) if rows else ""


def _row(host: str, worker: GpuWorker) -> tuple[str, ...]:
    allocator = " on ".join(
        name.removesuffix("MemoryResource").removesuffix("ResourceAdaptor") for name in worker["allocator"]
    )
    return (
        worker["name"],
        host,
        f"{worker['device'][:12]} {worker['model']}",
        f"{_size(worker['memory_used'])} of {_size(worker['memory_total'])}",
        _size(worker["device_memory_limit"]),
        f"{_size(worker['pool_size'])} {allocator}" if worker["pool_size"] else allocator,
        "GPU" if worker["sends_gpu_memory"] else "host",
        worker["ucx_tls"] or "-",
        worker["ucx_net_devices"] or "-",
    )


def _size(size: int | None) -> str:
    return "-" if size is None else format_size(size)
