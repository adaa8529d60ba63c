"""Fails when a new distributed no longer fits what ibstack changes or relies on."""

import asyncio
import inspect
import socket
from contextlib import AsyncExitStack

import dask.array.random
import dask.config
import distributed.versions
import distributed.worker
import pytest
from distributed import Scheduler, SchedulerPlugin, Worker

from ibstack.runtime.dask_internals import patches, worker, worker_table
from ibstack.runtime.dask_internals.compatibility import incompatibilities
from ibstack.runtime.scheduler.server import RunScheduler

ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def test_joining_workers_are_compared_with_the_first_and_not_with_all(monkeypatch):
    compared, stock = [], distributed.versions.error_message

    def counting(scheduler, workers, *others, **options):
        compared.append(len(workers))
        return stock(scheduler, workers, *others, **options)

    async def join(kind):
        compared.clear()
        async with kind(dashboard=False, **ON_LOOPBACK) as scheduler:
            for joined in [await Worker(scheduler.address, nthreads=1, **ON_LOOPBACK) for _ in range(4)]:
                await joined.close()
        return list(compared)

    monkeypatch.setattr(distributed.versions, "error_message", counting)
    assert asyncio.run(join(Scheduler)) == [1, 2, 3, 4], "distributed has mended this: remove WorkerTable.items"
    assert asyncio.run(join(RunScheduler)) == [1, 1, 1, 1]


def test_a_worker_with_other_versions_is_still_warned(monkeypatch):
    ours, warnings = distributed.versions.get_versions(), []
    # Dask compares numpy among workers only, so this needs the first worker's versions.
    other = ours | {"packages": ours["packages"] | {"numpy": "1999.1.0"}}
    monkeypatch.setattr(distributed.worker.logger, "warning", warnings.append)

    async def join():
        warned = []
        async with AsyncExitStack() as stack:
            scheduler = await stack.enter_async_context(RunScheduler(dashboard=False, **ON_LOOPBACK))
            for versions in (ours, other, ours):
                warnings.clear()
                monkeypatch.setattr(distributed.worker, "get_versions", versions.copy)
                await stack.enter_async_context(Worker(scheduler.address, nthreads=1, **ON_LOOPBACK))
                warned.append(any("1999.1.0" in warning for warning in warnings))
        return warned

    assert asyncio.run(join()) == [False, True, False]


def test_plugins_see_every_worker_while_workers_join_and_leave_together():
    seen = []

    class Counter(SchedulerPlugin):
        def add_worker(self, scheduler, worker):
            seen.append(len(list(scheduler.workers.items())))

        async def remove_worker(self, scheduler, worker, **_):
            seen.append(len(list(scheduler.workers)))

    async def join_and_leave():
        async with AsyncExitStack() as stack:
            scheduler = await stack.enter_async_context(RunScheduler(dashboard=False, **ON_LOOPBACK))
            scheduler.add_plugin(Counter())
            for _ in range(3):
                await stack.enter_async_context(Worker(scheduler.address, nthreads=1, **ON_LOOPBACK))
            await scheduler.remove_together(list(scheduler.workers.values()), "test", expected=True)

    asyncio.run(join_and_leave())
    assert seen == [1, 2, 3, 2, 1, 0]


def test_workers_look_their_versions_up_through_the_name_that_is_cached(monkeypatch):
    assert "versions=get_versions()" in inspect.getsource(Worker._register_with_scheduler)
    monkeypatch.setattr(distributed.worker, "get_versions", distributed.worker.get_versions)
    patches.cache_worker_versions()
    assert distributed.worker.get_versions() is distributed.worker.get_versions()


def test_an_idle_worker_runs_no_timer_but_those_that_keep_it_connected():
    async def timers():
        async with (
            Scheduler(dashboard=False, **ON_LOOPBACK) as scheduler,
            worker.QuietWorker(scheduler.address, nthreads=1, memory_limit="8GB", **ON_LOOPBACK) as quiet,
        ):

            def running():
                return {name for name, timer in quiet.periodic_callbacks.items() if timer.is_running()}

            idle = running()
            quiet.update_data({"x": 1})
            busy = running()
            for _ in range(2):
                await quiet.heartbeat()
            return idle, busy, running()

    with dask.config.set({"distributed.worker.profile.enabled": False}):
        idle, busy, idle_again = asyncio.run(timers())
    assert idle == idle_again == {"heartbeat", "keep-alive"}
    assert "memory_monitor" in busy


def test_the_images_test_passes_on_this_dask_and_opens_no_port(monkeypatch):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("it opened a port"))
    assert list(incompatibilities(RunScheduler)) == []


def test_the_images_test_notices_loops_over_workers_that_have_moved(monkeypatch):
    monkeypatch.setattr(worker_table, "_ADD_WORKER", None)
    monkeypatch.setattr(worker_table, "_REMOVE_WORKER", None)
    assert [misfit.split()[0] for misfit in incompatibilities(RunScheduler)] == [
        "Scheduler.add_worker",
        "Scheduler.remove_worker",
    ]


def test_the_images_test_notices_a_dask_that_has_changed(monkeypatch):
    async def remove_worker(self, address, *, stimulus_id, novelty): ...

    monkeypatch.delattr(dask.array.random, "_cached_states")
    monkeypatch.setattr(Scheduler, "remove_worker", remove_worker)
    monkeypatch.setattr(worker, "_BUSY_TIMERS", ())
    monkeypatch.setattr(worker.QuietWorker, "start_periodic_callbacks", lambda _: None)
    found = "\n".join(incompatibilities(RunScheduler))
    assert all(sign in found for sign in ("no _cached_states", "remove_worker takes other", "a task does not run"))
