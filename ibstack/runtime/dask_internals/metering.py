"""What a process has used so far. A worker's figures ride on the heartbeats that it sends anyway."""

import resource
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from ibstack.comm import traffic

METRIC = "ibstack"


class Meter(NamedTuple):
    cpu_seconds: float = 0
    peak_memory: int = 0
    spilled: int = 0
    rdma: int = 0
    within_nodes: int = 0
    tcp: int = 0


def read_meter(worker: Any = None) -> tuple[float, ...]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    spilled = getattr(getattr(worker, "data", None), "cumulative_metrics", {}).get(("disk-write", "bytes"), 0)
    cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return cpu, own.ru_maxrss * 1024, int(spilled), *traffic.sent.values()


@cache
def count_traffic(protocol: str, *, has_rdma: bool) -> None:
    """On Dask's own kinds of connection. tls-ucx counts for itself."""
    if protocol == "tls-ucx":
        return
    module, name = ("distributed_ucxx.ucxx", "UCXX") if protocol == "ucx" else ("distributed.comm.tcp", "TCP")
    comm_class = getattr(import_module(module), name)
    stock, between_nodes = comm_class.write, traffic.RDMA if has_rdma else traffic.TCP

    async def write(self: Any, *arguments: Any, **options: Any) -> Any:
        size = await stock(self, *arguments, **options)
        if "_carrier" not in vars(self):
            self._carrier = traffic.WITHIN_NODES if self.same_host else between_nodes
        traffic.sent[self._carrier] += size
        return size

    comm_class.write = write
