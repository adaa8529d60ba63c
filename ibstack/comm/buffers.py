"""Buffers for large frames. Fresh memory costs as much to fault in as to fill, so a stream of frames reuses its own."""

import asyncio
import mmap
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed.protocol.utils import host_array

from ibstack.comm.libucp import address_of

# Memory that only the pool holds counts against the worker's limit, so there is little of it, and not for long.
_MOST_BYTES = 128 * 2**20
_MOST_BUFFERS = 8
_KEPT_SECONDS = 0.5
_LEAST_KEPT = 2**18
_HUGE_PAGE = 2 * 2**20
_LEAST_FOR_HUGE_PAGES = 2 * _HUGE_PAGE


@dataclass(frozen=True)
class _Buffer:
    memory: Any
    start: int
    size: int

    def view(self) -> memoryview:
        return memoryview(self.memory)[self.start : self.start + self.size]

    def holders(self) -> int:
        """Every view holds a reference to the memory, however it was made."""
        return sys.getrefcount(self.memory)


_ONLY_THE_POOL = _Buffer(bytearray(), 0, 0).holders()


def _allocate(size: int) -> _Buffer:
    """Starts on a page, and a large one on a huge page, which is quicker to fault in and to pin.

    malloc puts a block 16 bytes further into its page than the last, and between two such the kernel copies at a third
    of its speed on AMD's Zen 3.
    """
    if size < _LEAST_FOR_HUGE_PAGES:
        block = host_array(size + mmap.PAGESIZE)
        return _Buffer(block.obj, -address_of(block) % mmap.PAGESIZE, size)
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -address_of(memoryview(memory)) % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return _Buffer(memory, start, size)


class BufferPool:
    def __init__(self, loop: asyncio.AbstractEventLoop):
        self._loop = loop
        self._recent: deque[_Buffer] = deque(maxlen=_MOST_BUFFERS)
        self._expiry: asyncio.TimerHandle | None = None

    def take(self, size: int) -> memoryview:
        if size < _LEAST_KEPT:
            return host_array(size)
        if size > _MOST_BYTES:
            return _allocate(size).view()
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_KEPT_SECONDS, self._recent.clear)
        recent = self._recent
        for buffer in reversed(recent):
            if buffer.size == size and buffer.holders() == _ONLY_THE_POOL:
                return buffer.view()
        while sum(buffer.size for buffer in recent) + size > _MOST_BYTES:
            recent.popleft()
        recent.append(_allocate(size))
        return recent[-1].view()
