"""The GPU paths of `ibstack verify`: a CuPy array between GPU workers."""

from typing import Any

import numpy as np
from distributed import Client

from ibstack.core.fabric.transfers import PathReport
from ibstack.runtime.diagnostics.transfers import Trips, describe_end, judge, round_trips
from ibstack.runtime.messages import node_of


def _gpu_workers(dask_scheduler: Any) -> dict[str, str]:
    return {
        a: str(worker.name)
        for a, worker in dask_scheduler.workers.items()
        if "GPU" in worker.resources and worker.nanny
    }


async def _from_gpu(address: str, size: int, port_names: list[str], dask_worker: Any) -> Trips:
    import cupy

    data = cupy.asarray(np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8))
    return await round_trips(dask_worker.rpc, address, data, port_names)


def verify_gpus(client: Client, size: int) -> list[PathReport]:
    names = client.run_on_scheduler(_gpu_workers)
    if not names:
        return []
    nodes = [node_of(name) for name in names.values()]
    first = max(names, key=lambda address: nodes.count(node_of(names[address])))
    peers: dict[str, str] = {}
    for address in (address for address in names if address != first):
        peers.setdefault("in a node" if node_of(names[address]) == node_of(names[first]) else "between nodes", address)
    peers = peers or {"on one GPU": first}
    ends = client.run(describe_end, "workers", workers=list({first, *peers.values()}))
    results = []
    for where, address in sorted(peers.items()):
        found = client.run(_from_gpu, address, size, ends[first].ports, workers=[first])[first]
        results.append(judge(f"CuPy {where}", ends[first], ends[address], size, found))
    return results
