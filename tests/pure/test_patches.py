"""Fails when a new distributed no longer fits what ibstack changes or relies on."""

import asyncio
import inspect
import socket

import dask.array.random
import dask.config
import distributed.versions
import distributed.worker
import pytest
from distributed import Scheduler, Worker

from ibstack.runtime.dask_internals import patches, worker
from ibstack.runtime.dask_internals.fit import misfits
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
    assert asyncio.run(join(Scheduler)) == [1, 2, 3, 4], "distributed has mended this: remove the patch"
    assert asyncio.run(join(RunScheduler)) == [1]


def test_a_worker_with_other_versions_is_still_warned():
    async def compare():
        scheduler, versions = RunScheduler(dashboard=False, **ON_LOOPBACK), distributed.versions.get_versions()
        other = versions | {"packages": versions["packages"] | {"dask": "1999.1.0"}}
        warnings = [scheduler.compare_versions(theirs)["warning"] for theirs in (versions, other, versions)]
        await scheduler.close()
        return warnings

    assert ["1999.1.0" in warning for warning in asyncio.run(compare())] == [False, True, False]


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
    assert list(misfits(RunScheduler)) == []


def test_the_images_test_notices_a_dask_that_has_changed(monkeypatch):
    async def remove_worker(self, address, *, stimulus_id, novelty): ...

    monkeypatch.delattr(dask.array.random, "_cached_states")
    monkeypatch.setattr(Scheduler, "remove_worker", remove_worker)
    monkeypatch.setattr(worker, "_BUSY_TIMERS", ())
    monkeypatch.setattr(worker.QuietWorker, "start_periodic_callbacks", lambda _: None)
    found = "\n".join(misfits(RunScheduler))
    assert all(sign in found for sign in ("no _cached_states", "remove_worker takes other", "a task does not run"))
