"""A tls-ucx connection within a node: a Unix socket with no cipher and no UCX, which costs next to nothing to keep."""

import socket
import weakref
from collections.abc import Generator
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from tornado import gen

from ibstack.comm import peer_memory, traffic, transports, wire_format
from ibstack.comm.local_wire import LocalWire
from ibstack.comm.messages import HANDSHAKE_KEY, Route, configured_threshold, frames_of, message_of, size_on_the_wire


class LocalComm(Comm):
    def __init__(self, line: socket.socket, local_address: str, peer_address: str, deserialize: bool):
        super().__init__(deserialize=deserialize)
        self._local_addr, self._peer_addr = local_address, peer_address  # Dask's connect() reads these names.
        self._wire = LocalWire(line)
        self._is_closing = self._peer_fetches = False
        self._threshold = configured_threshold()
        weakref.finalize(self, self._wire.abort).atexit = False

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return True

    def handshake_info(self) -> dict[str, Any]:
        fetches = allows_fetching() and peer_memory.can_read(self._wire.peer_pid)
        return super().handshake_info() | {HANDSHAKE_KEY: {"fetches": fetches}}

    def handshake_configuration(self, local: dict[str, Any], remote: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        self._peer_fetches = allows_fetching() and remote[HANDSHAKE_KEY]["fetches"]
        return dict(super().handshake_configuration(local, remote))

    def route(self) -> Route:
        if self._peer_fetches:
            return Route("shared memory", [("cma", "memory")], "")
        return Route("local socket", [("unix", "memory")], "")

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        self._raise_if_closed()
        frames, sizes = await frames_of(self, msg, serializers, on_error)
        self._raise_if_closed()
        self._wire.send(
            frames, sizes, wire_format.bulk_of(frames, sizes, self._threshold) if self._peer_fetches else ()
        )
        traffic.sent[traffic.WITHIN_NODES] += (size := size_on_the_wire(sizes))
        return size

    async def read(self, deserializers: Any = None) -> Any:
        wire = self._wire
        while not wire.inbox:
            if wire.error:
                raise CommClosedError(f"in {self}: {wire.error}")
            try:
                await wire.change()
            except BaseException:
                self.abort()  # As on tcp://. Or the next reader would get this one's answer.
                raise
        return await message_of(self, wire.inbox.popleft(), deserializers)

    def _raise_if_closed(self) -> None:
        if self._is_closing or self._wire.error:
            raise CommClosedError(f"in {self}: {self._wire.error or 'the connection is closing'}")

    @gen.coroutine
    def close(self) -> Generator[Any, Any, None]:  # type: ignore[override]
        """Like Dask's own, it begins without being awaited."""
        self._is_closing = True
        try:
            while self._wire.is_sending and not self._wire.error:
                yield self._wire.change()
        finally:
            self.abort()

    def abort(self) -> None:
        self._wire.abort()

    def closed(self) -> bool:
        return self._is_closing or bool(self._wire.error and not self._wire.inbox)


def allows_fetching() -> bool:
    return "cma" in transports.shared_memory_transports(transports.wanted())
