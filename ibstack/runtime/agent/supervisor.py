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
from ibstack.core.units import format_size
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.forkserver import ForkRequest, WorkerEvent
from ibstack.runtime.agent.restarts import RETIRED, Slot, after_death
from ibstack.runtime.messages import News

logger = logging.getLogger("ibstack.agent")
_MEMORY_CHECK_SECONDS = 0.2
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Supervisor:
    def __init__(self, channel: socket.socket, slots: Sequence[Slot], scratch: Path, memory: int, pace: int):
        """`memory` is the resident size at which a worker is killed, or 0. `pace` workers may be joining at once."""
        self.slots = slots
        self.env: dict[str, str] = {}
        self.path: list[str] = []
        self.restarts = 0
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._channel, self._scratch, self._memory, self._pace = channel, scratch, memory, pace
        self._waiting = deque(slots)
        self._joining: set[Slot] = set()
        self._winding_down = False

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._channel, self._on_event)
        self._fork_more()
        if self._memory:
            self._check_memory()

    def news(self) -> News:
        return {"restarts": self.restarts, "gpu_workers": []}

    def wind_down(self) -> None:
        self._winding_down = True
        self._waiting.clear()
        self._finish_if_empty()

    def restart(self, names: Collection[str] | None = None) -> None:
        for slot in self.slots:
            if slot.pid and (names is None or slot.name in names):
                slot.blameless = True
                self._kill(slot, "a client asked for it")

    def _kill(self, slot: Slot, cause: str) -> None:
        slot.cause = cause
        with suppress(ProcessLookupError):
            os.kill(slot.pid, signal.SIGKILL)

    def _fork_more(self) -> None:
        while self._waiting and len(self._joining) < self._pace and not self._winding_down:
            slot = self._waiting.popleft()
            self._joining.add(slot)
            slot.started, slot.blameless, slot.cause = time.monotonic(), False, ""
            request = ForkRequest(
                slot.index, slot.name, sorted(slot.cpus), str(self._directory(slot)), self.env, self.path
            )
            forkserver.send(self._channel, request)

    def _directory(self, slot: Slot) -> Path:
        return self._scratch / f"worker-{slot.index}"

    def _on_event(self) -> None:
        event = forkserver.receive(self._channel, WorkerEvent)
        if event is None:
            asyncio.get_running_loop().remove_reader(self._channel)
            for slot in self.slots:
                if slot.pid:
                    forkserver.kill_group(slot.pid)
            self._fail(IbstackError("the fork server died."))
            return
        slot = self.slots[event.slot]
        if event.kind == "forked":
            slot.pid = event.pid
            with suppress(OSError):
                slot.statm = os.open(f"/proc/{slot.pid}/statm", os.O_RDONLY)
        elif event.kind == "worked":
            slot.blameless = True
        else:
            self._joining.discard(slot)
            if event.kind == "exited":
                self._on_exit(slot, event.status)
            self._fork_more()

    def _on_exit(self, slot: Slot, status: int) -> None:
        if slot.statm >= 0:
            os.close(slot.statm)
        slot.pid, slot.statm = 0, -1
        if self._winding_down or status == RETIRED:
            slot.retired = True
            self._finish_if_empty()
            return
        shutil.rmtree(self._directory(slot), ignore_errors=True)
        try:
            restart = after_death(slot, status, time.monotonic())
        except IbstackError as error:
            self._fail(error)
            return
        logger.warning("Worker %s %s; restarting it.", slot.name, restart.cause)
        self.restarts += 1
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

    def _fail(self, error: IbstackError) -> None:
        if not self.finished.done():
            self.finished.set_exception(error)

    def _check_memory(self) -> None:
        for slot in self.slots:
            if slot.statm >= 0 and not slot.cause:
                with suppress(OSError):
                    resident = int(os.pread(slot.statm, 128, 0).split()[1]) * _PAGE
                    if resident > self._memory:
                        self._kill(slot, f"it used {format_size(resident)}, too near its memory limit")
        asyncio.get_running_loop().call_later(_MEMORY_CHECK_SECONDS, self._check_memory)
