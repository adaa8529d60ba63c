"""Keeps a node's workers running: starts them at a pace, restarts them, and holds them to their memory."""

from __future__ import annotations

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
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.units import format_size
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.worker import RETIRED

logger = logging.getLogger("ibstack.agent")
_MEMORY_CHECK_SECONDS = 0.2
_CRASHES_IN_A_LOOP = 5
_HEALTHY_SECONDS = 60
_PAGE = os.sysconf("SC_PAGE_SIZE")


@dataclass(eq=False)
class Slot:
    index: int
    name: str
    cpus: Collection[int]
    pid: int = 0
    started: float = 0
    statm: int = -1
    blameless: bool = False
    """It has had a task, or was killed on request, so its death says nothing about the node."""
    cause: str = ""
    crashes: int = 0
    retired: bool = False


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
            forkserver.send(
                self._channel,
                slot=slot.index,
                name=slot.name,
                cpus=sorted(slot.cpus),
                directory=str(self._directory(slot)),
                env=self.env,
                path=self.path,
            )

    def _directory(self, slot: Slot) -> Path:
        return self._scratch / f"worker-{slot.index}"

    def _on_event(self) -> None:
        message = forkserver.receive(self._channel)
        if message is None:
            asyncio.get_running_loop().remove_reader(self._channel)
            for slot in self.slots:
                if slot.pid:
                    forkserver.kill_group(slot.pid)
            self._fail(IbstackError("the fork server died."))
            return
        slot = self.slots[message["slot"]]
        if message["event"] == "forked":
            slot.pid = message["pid"]
            with suppress(OSError):
                slot.statm = os.open(f"/proc/{slot.pid}/statm", os.O_RDONLY)
        elif message["event"] == "worked":
            slot.blameless = True
        else:
            self._joining.discard(slot)
            if message["event"] == "exited":
                self._on_exit(slot, message["status"])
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
        how = (
            f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )
        cause = f"was killed because {slot.cause}" if slot.cause else how
        healthy = slot.blameless or time.monotonic() - slot.started > _HEALTHY_SECONDS
        slot.crashes = 0 if healthy else slot.crashes + 1
        if slot.crashes >= _CRASHES_IN_A_LOOP:
            hint = "raise memory_per_worker." if slot.cause else "check the preload, env and dask settings."
            self._fail(IbstackError(f"worker {slot.name} died {slot.crashes} times in a row; it {cause}.", hint))
            return
        logger.warning("Worker %s %s; restarting it.", slot.name, cause)
        self.restarts += 1
        # The pause lets the scheduler notice the death, so that the name is free again.
        asyncio.get_running_loop().call_later(0.1 * 2**slot.crashes, self._requeue, slot)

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
