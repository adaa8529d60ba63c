"""Dask's worker, made quiet for when it has nothing to do, and safe to fork."""

import asyncio
import sys
import time
from collections.abc import Callable
from typing import Any

from distributed import Worker
from distributed.core import Status

# These watch tasks and data, and have nothing to find while the worker is idle.
_BUSY_TIMERS = ("find-missing", "memory_monitor", "monitor", "shift_counters", "tick", "ticks")


class QuietWorker(Worker):
    """Has no HTTP server, and while it is idle no timer but the heartbeat."""

    on_first_task: Callable[[], None] | None = None
    was_retired = False
    wants_restart = False
    _timers_on = False
    _was_active = False

    def start_http_server(self, *args: Any, **options: Any) -> None:
        pass

    def start_periodic_callbacks(self) -> None:
        for name, timer in self.periodic_callbacks.items():
            if name not in _BUSY_TIMERS and not timer.is_running():
                timer.start()

    def _switch_timers(self, on: bool) -> None:
        self._timers_on = on
        self._last_tick = self._last_tick_cycle = time.time()
        for name in _BUSY_TIMERS:
            if timer := self.periodic_callbacks.get(name):
                timer.start() if on else timer.stop()

    def handle_stimulus(self, *stims: Any) -> None:
        super().handle_stimulus(*stims)
        state = self.state
        if state.executing or state.long_running or state.in_flight_tasks or state.missing_dep_flight:
            self._note_activity()

    def _handle_remove_worker(self, worker: str, stimulus_id: str) -> None:
        """A fetch that the same batch of messages began is not connecting yet, and would try for Dask's whole timeout."""
        if worker in self.state.in_flight_workers:
            asyncio.get_running_loop().call_soon(self.rpc.remove, worker)
        super()._handle_remove_worker(worker, stimulus_id)

    def update_data(self, *args: Any, **options: Any) -> Any:
        self._note_activity()
        return super().update_data(*args, **options)

    def _note_activity(self) -> None:
        self._was_active = True
        if not self._timers_on and self.status not in (Status.closing, Status.closed):
            self._switch_timers(True)
        if self.on_first_task:
            notify, self.on_first_task = self.on_first_task, None
            notify()

    async def heartbeat(self) -> None:
        state = self.state
        at_work = state.executing or state.long_running or state.missing_dep_flight or state.actors
        busy = self._was_active or bool(at_work) or self.status != Status.running
        self._was_active = False
        if self._timers_on != busy and self.status not in (Status.closing, Status.closed):
            self._switch_timers(busy)
        if not busy:
            self.monitor.update()
            if "memory_monitor" in self.periodic_callbacks:
                await self.memory_manager.memory_monitor(self)
        await super().heartbeat()

    async def close_gracefully(self, restart: bool | None = None, reason: str = "worker-close-gracefully") -> Any:
        # Known at once: the scheduler's farewell may close it before this call does.
        is_leaving_anyway = self.status == Status.closing_gracefully
        self.wants_restart = not is_leaving_anyway and bool(self.lifetime_restart if restart is None else restart)
        return await super().close_gracefully(restart, reason)

    async def close_to_restart(self) -> None:
        await self.close(nanny=False, executor_wait=False, reason="restart")

    async def close(self, *args: Any, **options: Any) -> Any:
        # nanny=False is how a worker asks to be restarted.
        retiring = self.status == Status.closing_gracefully and options.get("nanny", True)
        self.was_retired |= bool(retiring) or options.get("reason") in ("scheduler-close", "scheduler-close-worker")
        return await super().close(*args, **options)


def reseed() -> None:
    """Python reseeds its own generator after a fork. NumPy's, and those that dask.array keeps, are inherited."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    getattr(sys.modules.get("dask.array.random"), "_cached_states", {}).clear()


def device_memory_limit(worker: Any) -> int | None:
    """Where a GPU worker starts to spill, with JIT unspilling or without."""
    spill_at = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    return getattr(getattr(worker.data, "manager", None), "_device_memory_limit", spill_at)


def last_ended_for_memory(nanny: Any) -> int:
    """The pid of the last worker that this nanny has."""
    return int(nanny.memory_manager._last_terminated_pid)
