"""`ibstack verify`, inside the container: moves data along each path of a live run, and prints what carried it."""

import socket
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Client
from distributed.core import ConnectionPool, send_recv
from distributed.protocol import to_serialize

from ibstack.comm import libucp
from ibstack.comm.connection import TlsUcx
from ibstack.comm.local import LocalComm
from ibstack.comm.transports import is_rdma
from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import discover_ports
from ibstack.core.fabric.transfers import Lane, PathReport
from ibstack.core.run.directory import find_run
from ibstack.runtime.client.joining import own_network
from ibstack.runtime.messages import node_of

_ROUNDS = 3
_LARGEST_PACKET = 4096


@dataclass(frozen=True)
class End:
    host: str
    ports: list[str]


@dataclass(frozen=True)
class Trips:
    intact: bool
    transports: list[Lane]
    bytes_per_second: int
    packets: int | None
    obstacle: str = ""


def describe_end(role: str) -> End:
    return End(socket.gethostname(), [port.name for port in own_network(find_run().record.spec, role).policy.ports])


def _packets(port_names: list[str]) -> int | None:
    counts = [port.packets() for port in discover_ports() if port.name in port_names]
    return sum(filter(None, counts)) if counts and None not in counts else None


def _lanes(comm: Any) -> list[tuple[str, str]]:
    if isinstance(comm, TlsUcx | LocalComm):
        return list(comm.route().lanes)
    if comm.peer_address.startswith("ucx"):
        return libucp.lanes(int(comm.ep.ucp_endpoint))[1:]  # the first only made the connection
    return []


async def round_trips(pool: ConnectionPool, address: str, data: Any, port_names: list[str]) -> Trips:
    """On a connection from the pool that this end's real transfers use."""
    comm = await pool.connect(address)
    try:
        before, seconds = _packets(port_names), []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            (back,) = await send_recv(comm, op="echo", data=[to_serialize(data)])
            seconds.append(time.perf_counter() - start)
        after = _packets(port_names)
        lanes = [Lane(*lane) for lane in dict.fromkeys(_lanes(comm))]
        packets = None if before is None or after is None else after - before
        obstacle = comm.route().obstacle if isinstance(comm, TlsUcx) else ""
        return Trips(back.tobytes() == data.tobytes(), lanes, round(2 * data.nbytes / min(seconds)), packets, obstacle)
    finally:
        pool.reuse(address, comm)


def _sample(size: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)


async def _from_worker(address: str, size: int, port_names: list[str], dask_worker: Any) -> Trips:
    return await round_trips(dask_worker.rpc, address, _sample(size), port_names)


def trips_between(client: Client, source: str, target: str, size: int, port_names: list[str]) -> Trips:
    """Between two workers. `port_names` are the source's."""
    trips: Trips = client.run(_from_worker, target, size, port_names, workers=[source])[source]
    return trips


def judge(path: str, source: End, target: End, size: int, trips: Trips) -> PathReport:
    # Within a node, shared memory is the right way.
    expected = bool(source.ports and target.ports) and source.host != target.host
    # UCX lists every lane of an endpoint, used or not, so the port has to agree.
    counted = trips.packets is None or trips.packets >= _ROUNDS * size // _LARGEST_PACKET
    used = any(is_rdma(lane.transport) for lane in trips.transports) and counted
    ok = trips.intact and (used or not expected)
    return PathReport(path, source.host, target.host, **vars(trips), rdma_expected=expected, rdma_used=used, ok=ok)


def verify_paths(client: Client, size: int) -> list[PathReport]:
    by_node: dict[str, list[str]] = {}
    for address, name in client.run_on_scheduler(_worker_names).items():
        by_node.setdefault(node_of(name), []).append(address)
    if not by_node:
        raise IbstackError("the run has no workers now.", "try again when `ibstack status` shows some.")
    candidates = [address for addresses in list(by_node.values())[:16] for address in addresses[:2]]
    ends, here = client.run(describe_end, "workers", workers=candidates), describe_end("clients")
    first = min(ends, key=lambda address: ends[address].host == here.host)
    second = min(set(ends) - {first}, key=lambda address: ends[address].host == ends[first].host, default=None)

    scheduler = client.run_on_scheduler(describe_end, "scheduler")
    results = []
    for path, address, end in (("worker", first, ends[first]), ("scheduler", client.scheduler.address, scheduler)):  # type: ignore[union-attr]
        found = client.sync(round_trips, client.rpc, address, _sample(size), here.ports)
        results.append(judge(f"client to {path}", here, end, size, found))
    if second:
        found = trips_between(client, first, second, size, ends[first].ports)
        results.append(judge("worker to worker", ends[first], ends[second], size, found))
    return results


def _worker_names(dask_scheduler: Any) -> dict[str, str]:
    return {address: str(worker.name) for address, worker in dask_scheduler.workers.items()}
