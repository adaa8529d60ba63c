"""Whether this version of Dask has the parts that ibstack leans on. It tries them within the process, on no port."""

import asyncio
import inspect
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import dask.config
import distributed.versions
import distributed.worker
from distributed import Client, Scheduler, Security, Worker
from distributed.deploy import Cluster
from distributed.http.routing import RoutingApplication

from ibstack.runtime.dask_internals.dashboard_links import LINK_MAKERS
from ibstack.runtime.dask_internals.scheduler import ScalableScheduler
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


def incompatibilities(scheduler_class: type[ScalableScheduler]) -> Iterator[str]:
    """A sentence for each way in which this Dask differs from what ibstack expects."""
    attributes = list(_ATTRIBUTES)
    if find_spec("numpy"):
        attributes.append((import_module("dask.array.random"), "_cached_states"))
    for owner, name in attributes:
        if not hasattr(owner, name):
            yield f"{owner.__name__} has no {name}"
    for ours, stock in ((scheduler_class, Scheduler), (QuietWorker, Worker)):
        for name, method in inspect.getmembers(stock, inspect.isfunction):
            accepted, passed = (inspect.signature(f).parameters for f in (getattr(ours, name), method))
            if "options" not in accepted and not passed.keys() <= accepted.keys():
                yield f"{stock.__name__}.{name} takes other arguments"
    try:
        with dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.profile.enabled": False}):
            yield from asyncio.run(asyncio.wait_for(_try_a_cluster(scheduler_class), 120))
    except Exception as error:
        yield f"a task does not run: {error!r}"


async def _try_a_cluster(scheduler_class: type[ScalableScheduler]) -> list[str]:
    """Raises if the cluster does not work. Returns the ways in which it would be slow with thousands of workers."""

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
        return await _loops_over_all_workers(scheduler)


async def _loops_over_all_workers(scheduler: ScalableScheduler) -> list[str]:
    """Two more workers join the scheduler's one, and leave together."""
    found = []
    with patch.object(distributed.versions, "error_message", wraps=distributed.versions.error_message) as compare:
        async with QuietWorker(scheduler.address, nthreads=1) as a, QuietWorker(scheduler.address, nthreads=1) as b:
            if [len(call.args[1]) for call in compare.call_args_list] != [1, 1]:
                found.append("Scheduler.add_worker compares versions in another way")
            leaving = [scheduler.workers[worker.address] for worker in (a, b)]
            with patch.object(scheduler, "worker_send", wraps=scheduler.worker_send) as send:
                await scheduler.remove_together(leaving, "fit", expected=True)
            if any(call.args[0] in (a.address, b.address) for call in send.call_args_list):
                found.append("Scheduler.remove_worker tells the other workers in another way")
    return found
