"""Stock Dask beside a run: a plain scheduler next to the run's, and as many plain workers on the same cores."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import dask.config
from distributed import Client, Scheduler, Security, Worker
from distributed.comm.addressing import get_address_host
from distributed.config import initialize_logging

from ibstack.core.errors import IbstackError
from ibstack.core.libraries import own_module
from ibstack.core.records import decode, encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.dask_keys import dotted

_MODULE = "ibstack.runtime.diagnostics.stock_dask"
_children: list[subprocess.Popen[bytes]] = []


@dataclass(frozen=True)
class StockNode:
    protocol: str
    key_file: str
    config: dict[str, Any]
    host: str
    threads: int
    memory_limit: int
    scheduler: str = ""
    """Empty for the scheduler itself."""
    workers: int = 0
    cpus: list[int] = field(default_factory=list)

    def security(self) -> Security:
        if self.protocol == "tcp":
            return Security(require_encryption=False)
        files = {
            f"tls_{role}_{part}": self.key_file
            for role in ("client", "scheduler", "worker")
            for part in ("cert", "key")
        }
        return Security(require_encryption=True, tls_ca_file=self.key_file, **files)


@contextmanager
def stock_client(client: Client, run: RunDirectory, protocol: str) -> Iterator[Client]:
    spec, group = run.record.spec, run.record.groups[0]
    config = {"logging.distributed": "warning"} | dotted(spec.dask)
    own_host = get_address_host(client.scheduler_info()["address"])
    node = StockNode(protocol, str(run.key_file), config, own_host, group.threads, group.memory_per_worker)
    cpus_by_host: dict[str, dict[str, list[int]]] = {}
    for address, (name, cpus) in client.run(_place).items():
        cpus_by_host.setdefault(name, {})[address] = cpus
    starters = [min(workers) for workers in cpus_by_host.values()]
    try:
        scheduler = client.run_on_scheduler(_spawn, node)
        for starter, workers in zip(starters, cpus_by_host.values(), strict=True):
            cpus = sorted({cpu for own in workers.values() for cpu in own})
            there = replace(node, host=get_address_host(starter), scheduler=scheduler, workers=len(workers), cpus=cpus)
            client.run(_spawn, there, workers=[starter])
        with Client(scheduler, security=node.security(), set_as_default=False) as stock:
            stock.wait_for_workers(sum(map(len, cpus_by_host.values())), timeout=spec.startup_timeout)
            yield stock
    finally:
        with suppress(OSError):
            client.run(_end_children, workers=starters)
            client.run_on_scheduler(_end_children)


def _place() -> tuple[str, list[int]]:
    return os.environ["IBSTACK_HOST"], sorted(os.sched_getaffinity(0))


async def _spawn(node: StockNode) -> str:
    """The scheduler's address, or nothing for workers. They end when this process does."""
    command = [*own_module(_MODULE), json.dumps(encode(node))]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    _children.append(child)
    if node.scheduler or not child.stdout:
        return ""
    if not (address := (await asyncio.to_thread(child.stdout.readline)).decode().strip()):
        raise IbstackError("stock Dask's scheduler did not start.", "see the scheduler's log.")
    return address


async def _end_children() -> None:
    while _children:
        await asyncio.to_thread(_children.pop().communicate)


class _WorkerWithoutPages(Worker):
    def start_http_server(self, *args: Any, **options: Any) -> None:
        """Dask's has no authentication."""


async def _serve(node: StockNode) -> None:
    server: Any
    common: dict[str, Any] = {"host": node.host, "protocol": node.protocol, "security": node.security()}
    if node.scheduler:
        server = await _WorkerWithoutPages(
            node.scheduler, nthreads=node.threads, memory_limit=node.memory_limit, **common
        )
    else:
        server = Scheduler(port=0, dashboard=False, dashboard_address="127.0.0.1:0", **common)
        server.http_server.stop()
        print((await server).address, flush=True)
    await server.finished()


def main(node: StockNode) -> None:
    """Forks after the imports, which are not what is compared."""
    dask.config.set(node.config)
    initialize_logging(dask.config.config)
    if node.cpus:
        os.sched_setaffinity(0, node.cpus)
    import_module("dask.array")
    for _ in range(node.workers or 1):
        if not os.fork():
            try:
                asyncio.run(_serve(node))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
    os.close(1)  # so that the reader hears of a scheduler that fails
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(decode(StockNode, json.loads(sys.argv[1])))
