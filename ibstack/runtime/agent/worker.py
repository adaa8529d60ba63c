"""A worker process: forked from the fork server, and quiet when it has nothing to do."""

from __future__ import annotations

import asyncio
import gc
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from distributed import Worker
from distributed.core import Status
from distributed.security import Security

from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.agent import forkserver
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preload import SetupPlugin

# Not 0, which a task may exit with.
RETIRED = 74
_UNPLANNED_END = 75
# These watch tasks and data, and have nothing to find while the worker is idle.
_BUSY_TIMERS = ("find-missing", "memory_monitor", "monitor", "shift_counters", "tick", "ticks")


class QuietWorker(Worker):
    """Has no HTTP server, and while it is idle no timer but the heartbeat."""

    on_first_task: Callable[[], None] | None = None
    was_retired = False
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

    def handle_stimulus(self, *stimuli: Any) -> None:
        super().handle_stimulus(*stimuli)
        state = self.state
        if state.executing or state.long_running or state.in_flight_tasks or state.missing_dep_flight:
            self._note_activity()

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

    async def close(self, *args: Any, **options: Any) -> Any:
        # nanny=False is how a worker asks to be restarted.
        retiring = self.status == Status.closing_gracefully and options.get("nanny", True)
        self.was_retired |= bool(retiring) or options.get("reason") in (
            "scheduler-close",
            "scheduler-close-worker",
        )
        return await super().close(*args, **options)


@dataclass(frozen=True)
class WorkerTemplate:
    """All that the workers of a node have in common, worked out once before the fork."""

    spec: Spec
    group: Group
    scheduler: str
    network: Network
    security: Security
    scratch: Path
    setups: list[ModuleType]

    def run(self, request: forkserver.Request, channel: socket.socket) -> int:
        cpus = request["cpus"]
        if cpus:
            os.sched_setaffinity(0, cpus)
            os.environ.update(self.network.policy.variables(self.network.interface.name, cpus))
        os.environ.update(request["env"])
        sys.path[:0] = request["path"]
        reseed()
        gc.enable()
        return asyncio.run(self._serve(request, channel))

    async def _serve(self, request: forkserver.Request, channel: socket.socket) -> int:
        slot = request["slot"]
        worker = QuietWorker(
            self.scheduler,
            name=request["name"],
            host=self.network.interface.ip,
            nthreads=self.group.threads,
            memory_limit=self.group.memory_per_worker,
            resources=self.spec.resources | ({"CPU": self.group.threads} if self.spec.gpus_per_node else {}) or None,
            local_directory=request["directory"],
            security=self.security,
            death_timeout=self.spec.startup_timeout,
            # Until the scheduler sets the pace, a heartbeat must not compete with the workers still joining.
            heartbeat_interval=min(1 + self.spec.most_workers / 50, 60) * 1000,
            plugins=(SetupPlugin(self.setups),) if self.setups else (),
        )
        worker.on_first_task = lambda: forkserver.send(channel, event="worked", slot=slot)
        await worker
        forkserver.send(channel, event="joined", slot=slot)
        await worker.finished()
        sys.stdout.flush()
        # Leaving the loop would wait for tasks that still run.
        os._exit(RETIRED if worker.was_retired else _UNPLANNED_END)


def reseed() -> None:
    """Python reseeds its own generator after a fork. NumPy's, and those that dask.array keeps, are inherited."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    getattr(sys.modules.get("dask.array.random"), "_cached_states", {}).clear()
