"""Keeps a node's workers running: starts them at a pace, restarts them, and holds them to their memory."""

import asyncio
import logging
import os
import shutil
import signal
import socket
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.reasons import OOM_KILLER
from ibstack.core.units import format_size
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.forkserver import ForkRequest, WorkerEvent
from ibstack.runtime.agent.memory import MemoryGauge, oom_kills
from ibstack.runtime.agent.restarts import CLOSE_SIGNAL, LIFETIME_OVER, RETIRED, Slot, after_death
from ibstack.runtime.agent.scratch import store_folder
from ibstack.runtime.dask_internals.running_tasks import last_running_tasks
from ibstack.runtime.exchange.store import remove_indexes
from ibstack.runtime.messages import NodeUpdate, WorkerDeath

logger = logging.getLogger("ibstack.agent")
_MEMORY_CHECK_SECONDS = 0.2
_TEARDOWN_SECONDS = 5


class Supervisor:
    def __init__(self, channel: socket.socket, slots: Sequence[Slot], scratch: Path, memory: int, pace: int):
        """`memory` is the resident size at which a worker is killed, or 0. `pace` workers may be joining at once."""
        self.slots = slots
        self.restarts = 0
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._channel, self._scratch, self._memory, self._pace = channel, scratch, memory, pace
        self._waiting = deque(slots)
        self._joining: set[Slot] = set()
        self._gauges: dict[Slot, MemoryGauge] = {}
        self._winding_down = False
        self._deaths: list[WorkerDeath] = []
        self._oom_kills = oom_kills()
        self._servers: dict[Slot, socket.socket] = {}
        """The fork server of each worker that has a process, or is getting one."""
        asyncio.get_running_loop().add_reader(channel, self._on_event, channel)

    def fork_from(self, channel: socket.socket) -> None:
        """Has new workers forked by this server. The previous server ends with its last worker."""
        old, self._channel = self._channel, channel
        asyncio.get_running_loop().add_reader(channel, self._on_event, channel)
        self._release(old)

    def _release(self, channel: socket.socket) -> None:
        if channel is not self._channel and channel not in self._servers.values():
            asyncio.get_running_loop().remove_reader(channel)
            channel.close()

    def start(self) -> None:
        self._fork_more()
        if self._memory:
            self._check_memory()

    def news(self) -> NodeUpdate:
        deaths, self._deaths = self._deaths, []
        return {"restarts": self.restarts, "gpu_workers": [], "deaths": deaths, "cpu_seconds": time.process_time()}

    def wind_down(self) -> None:
        self._winding_down = True
        self._waiting.clear()
        self._finish_if_empty()

    async def restart(self, names: Collection[str] | None = None, *, hung: bool = False) -> None:
        """Returns when the old processes have gone. They get a moment for their teardown, unless they are `hung`."""
        old = [slot for slot in self._servers if names is None or slot.name in names]
        deadline, asked = time.monotonic() + _TEARDOWN_SECONDS, set[Slot]()
        for slot in old:
            slot.blameless = slot.is_asked_to_restart = True
        while old := [slot for slot in old if slot.is_asked_to_restart and slot in self._servers]:
            for slot in (slot for slot in old if slot.pid):
                if hung:
                    self._kill(slot, "it sent no heartbeat within worker-ttl, as when a task holds the GIL")
                elif slot not in asked or time.monotonic() > deadline:
                    with suppress(ProcessLookupError):
                        os.kill(slot.pid, signal.SIGKILL if slot in asked else CLOSE_SIGNAL)
                    asked.add(slot)
            await asyncio.sleep(0.05)

    def _kill(self, slot: Slot, cause: str) -> None:
        slot.cause = cause
        with suppress(ProcessLookupError):
            os.kill(slot.pid, signal.SIGKILL)

    def _fork_more(self) -> None:
        while self._waiting and len(self._joining) < self._pace and not self._winding_down:
            slot = self._waiting.popleft()
            self._joining.add(slot)
            slot.started, slot.blameless, slot.cause = time.monotonic(), False, ""
            slot.is_asked_to_restart = slot.is_too_large = False
            self._servers[slot] = self._channel
            request = ForkRequest(slot.index, slot.name, sorted(slot.cpus), str(self._directory(slot)))
            forkserver.send(self._channel, request)

    def _directory(self, slot: Slot) -> Path:
        return self._scratch / f"worker-{slot.index}"

    def _on_event(self, channel: socket.socket) -> None:
        event = forkserver.receive(channel, WorkerEvent)
        if event is None:
            asyncio.get_running_loop().remove_reader(channel)
            for slot in self.slots:
                if slot.pid:
                    forkserver.kill_group(slot.pid)
            self.fail(IbstackError("the fork server died."))
            return
        slot = self.slots[event.slot]
        if event.kind == "forked":
            slot.pid, slot.memory = event.pid, 0
            with suppress(OSError):
                self._gauges[slot] = MemoryGauge(slot.pid, len(self.slots), self._memory)
        elif event.failure:
            self.fail(IbstackError(event.failure.error, event.failure.hint))
        elif event.kind == "worked":
            slot.blameless = True
        else:
            self._joining.discard(slot)
            if event.kind == "exited":
                self._on_exit(slot, event.status)
            self._fork_more()

    def _on_exit(self, slot: Slot, status: int) -> None:
        if gauge := self._gauges.pop(slot, None):
            gauge.close()
        remove_indexes(store_folder(self._scratch), slot.pid)
        slot.pid = 0
        self._release(self._servers.pop(slot))
        if self._winding_down or (status == RETIRED and not slot.is_asked_to_restart):
            slot.retired = True
            self._finish_if_empty()
            return
        tasks = last_running_tasks(self._directory(slot))
        shutil.rmtree(self._directory(slot), ignore_errors=True)
        if status == -signal.SIGKILL and not slot.cause and oom_kills() > self._oom_kills:
            self._oom_kills += 1
            slot.cause, slot.is_too_large = f"its job or node ran out of memory, and {OOM_KILLER} chose it", True
        try:
            restart = after_death(slot, status, time.monotonic())
        except IbstackError as error:
            self.fail(error)
            return
        if restart.cause:
            logger.warning("Worker %s %s; restarting it.", slot.name, restart.cause)
            memory = max(slot.memory, 1) if slot.is_too_large else 0
            self._deaths.append(
                {"time": time.time(), "name": slot.name, "cause": restart.cause, "memory": memory, "tasks": tasks}
            )
        self.restarts += status != LIFETIME_OVER
        asyncio.get_running_loop().call_later(restart.pause, self._requeue, slot)

    def _requeue(self, slot: Slot) -> None:
        self._waiting.append(slot)
        self._fork_more()

    def _finish_if_empty(self) -> None:
        gone = [
            slot.retired or (self._winding_down and not slot.pid and slot not in self._joining) for slot in self.slots
        ]
        if all(gone) and not self.finished.done():
            self.finished.set_result(None)

    def fail(self, error: IbstackError) -> None:
        if not self.finished.done():
            self.finished.set_exception(error)

    def _check_memory(self) -> None:
        for slot, gauge in self._gauges.items():
            if not slot.cause:
                with suppress(OSError):
                    slot.memory = gauge.read() or slot.memory
                    if slot.memory > self._memory:
                        slot.is_too_large = True
                        self._kill(slot, f"it used {format_size(slot.memory)}, near or over its memory limit")
        asyncio.get_running_loop().call_later(_MEMORY_CHECK_SECONDS, self._check_memory)
