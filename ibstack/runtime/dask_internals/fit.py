"""Whether this version of Dask has the parts that ibstack leans on. It tries them within the process, on no port."""

import asyncio
import inspect
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import dask.config
import distributed.worker
from distributed import Client, Scheduler, Security, Worker
from distributed.deploy import Cluster
from distributed.http.routing import RoutingApplication

from ibstack.runtime.dask_internals.dashboard_links import LINK_MAKERS
from ibstack.runtime.dask_internals.worker import QuietWorker

_ATTRIBUTES: tuple[tuple[Any, str], ...] = (
    (distributed.worker, "get_versions"),
    (Security, "_get_tls_context"),
    (Scheduler, "_reschedule"),
    (Client, "_reconnect"),
    (Client, "_close"),
    *((module, "format_dashboard_link") for module in LINK_MAKERS),
    *((Cluster, name) for name in ("_start", "_close", "_wait_for_workers", "_scaling_status", "_log")),
)


def misfits(scheduler_class: type[Scheduler]) -> Iterator[str]:
    with_numpy = [(import_module("dask.array.random"), "_cached_states")] if find_spec("numpy") else []
    yield from (
        f"{owner.__name__} has no {name}" for owner, name in (*_ATTRIBUTES, *with_numpy) if not hasattr(owner, name)
    )
    if scheduler_class.add_worker is Scheduler.add_worker:
        yield "Scheduler.add_worker compares versions in another way"
    for ours, stock in ((scheduler_class, Scheduler), (QuietWorker, Worker)):
        for name, method in inspect.getmembers(stock, inspect.isfunction):
            accepted, passed = (inspect.signature(f).parameters for f in (getattr(ours, name), method))
            if "options" not in accepted and not passed.keys() <= accepted.keys():
                yield f"{stock.__name__}.{name} takes other arguments"
    try:
        with dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.profile.enabled": False}):
            asyncio.run(asyncio.wait_for(_run_a_task(scheduler_class), 120))
    except Exception as error:
        yield f"a task does not run: {error!r}"


async def _run_a_task(scheduler_class: type[Scheduler]) -> None:
    class Portless(scheduler_class):  # type: ignore[misc,valid-type]
        def start_http_server(self, *args: Any, **options: Any) -> None:
            self.http_application = RoutingApplication([])

    async with (
        Portless(protocol="inproc", dashboard=False) as scheduler,
        QuietWorker(scheduler.address, nthreads=1, memory_limit=2**40) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        if await client.submit(abs, -1) != 1 or not worker.periodic_callbacks["memory_monitor"].is_running():
            raise RuntimeError("the worker does not watch its memory")
        if await (await client.scatter(2, broadcast=True)) != 2 or not client._periodic_callbacks:
            raise RuntimeError("a broadcast does not arrive")
