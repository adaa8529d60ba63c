"""A node's one copy of a broadcast: a file with no name, which ends with the last process that holds it.

The first worker to listen on the broadcast's Unix socket fetches it. Each worker that connects gets the memory and the
listening socket too, so the socket stays open while any of them lives.
"""

import asyncio
import mmap
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from ibstack.comm import bulk, unix_sockets
from ibstack.core.libraries import memory_file
from ibstack.runtime.exchange.store import map_range, nameless_file

_NAME = "ibstack-broadcast"
_ATTEMPTS, _PAUSE_SECONDS = 20, 0.05


class NodeCopy:
    def __init__(self, descriptor: int, listening: socket.socket | None):
        self.memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._descriptor = descriptor
        self._unix_listener = listening and unix_sockets.SameUserListener(listening, self._share)

    def piece(self, start: int, size: int) -> memoryview:
        """A view to send. UCX can register only memory that is writable, and is no file on a disk."""
        if is_memory_file(self._descriptor):
            return map_range(self._descriptor, start, size)
        piece = bulk.spare_buffer(size)
        piece[:] = self.memory[start : start + size]
        return piece

    def _share(self, line: socket.socket) -> None:
        with line, suppress(OSError):
            if self._unix_listener:
                socket.send_fds(line, [b"."], [self._descriptor, self._unix_listener.socket.fileno()])

    def close(self) -> None:
        """The memory stays mapped while anything points into it."""
        os.close(self._descriptor)
        if self._unix_listener:
            self._unix_listener.close()


def is_memory_file(descriptor: int) -> bool:
    return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:")


def _new_file(size: int, folder: Path | None) -> int:
    """A disk's page cache has large pages, which a worker maps in a quarter of the time, and which the kernel can evict."""
    if folder:
        with suppress(OSError), open(nameless_file(folder, _NAME), "r+b", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            return os.dup(file.fileno())
    return memory_file(_NAME)


async def obtain(key: str, size: int, folder: Path | None, fill: Callable[[int], Awaitable[None]]) -> NodeCopy:
    """`fill` writes the broadcast to a descriptor. It is called only if no other worker of this node has it."""
    name, listening = unix_sockets.socket_name("broadcast", key), None
    for _ in range(_ATTEMPTS):  # After them another account has the name, and this copy is a private one.
        if line := unix_sockets.connect_as_same_user(name):
            with line:
                if descriptors := await _receive(line):
                    listening = socket.socket(fileno=descriptors[1])
                    listening.setblocking(False)
                    return NodeCopy(descriptors[0], listening)
        if listening := unix_sockets.claim(name):
            break
        await asyncio.sleep(_PAUSE_SECONDS)
    descriptor = -1
    try:
        descriptor = _new_file(size, folder)
        await fill(descriptor)
        return NodeCopy(descriptor, listening)
    except BaseException:
        if descriptor >= 0:
            os.close(descriptor)
        if listening:
            listening.close()
        raise


async def _receive(line: socket.socket) -> list[int]:
    """Returns the descriptors of the memory and of the socket, or none if the worker that was fetching has died."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(line, is_readable.set)
    try:
        await is_readable.wait()
        descriptors = socket.recv_fds(line, 1, 2)[1]
    except ConnectionError:
        return []
    finally:
        loop.remove_reader(line)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors
