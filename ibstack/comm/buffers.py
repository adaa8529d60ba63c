"""Buffers for large frames. Fresh memory costs as much to fault in as to fill, so a stream of frames reuses its own."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from typing import Any

from distributed.protocol.utils import host_array

# Memory that only the pool holds counts against the worker's limit, so there is little of it, and not for long.
_MOST_BYTES = 128 * 2**20
_MOST_BUFFERS = 8
_KEPT_SECONDS = 0.5


def _holders(buffers: deque[Any], index: int) -> int:
    return sys.getrefcount(buffers[index])


# Every view of a buffer holds a reference to it, however it was made.
_ONLY_THE_POOL = _holders(deque([bytearray()]), 0)


class BufferPool:
    def __init__(self, loop: asyncio.AbstractEventLoop):
        self._loop = loop
        self._recent: deque[Any] = deque(maxlen=_MOST_BUFFERS)
        self._expiry: asyncio.TimerHandle | None = None

    def take(self, size: int) -> memoryview:
        if size > _MOST_BYTES:
            return host_array(size)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_KEPT_SECONDS, self._recent.clear)
        recent = self._recent
        for index in reversed(range(len(recent))):
            if len(recent[index]) == size and _holders(recent, index) == _ONLY_THE_POOL:
                return memoryview(recent[index])
        while sum(map(len, recent)) + size > _MOST_BYTES:
            recent.popleft()
        fresh = host_array(size)
        recent.append(fresh.obj)
        return fresh
