"""Records on a Unix socket. Large frames stay where they are, and the receiver copies them out of the sender."""

import asyncio
import inspect
import socket
import struct
import threading
from collections import deque
from collections.abc import Collection, Generator
from enum import Enum
from itertools import islice
from typing import Any

from distributed.utils import ensure_memoryview

from ibstack.comm import peer_memory, unix_sockets, wire_format
from ibstack.comm.endpoints import current_ucx
from ibstack.comm.fork_safe_sockets import hang_up, has_hung_up, keep_from_children
from ibstack.comm.libucp import address_of
from ibstack.comm.messages import Frames

_FETCHED = wire_format.control_record(wire_format.FETCHED, b"")
_READ_BYTES = 2**15
_TURN_BYTES = 4 * 2**20
_MOST_PIECES = 256
_NOTHING = memoryview(b"")


class _Pause(Enum):
    """What the reader waits for."""

    DATA, NEXT_TURN, OWNER = range(3)


class LocalWire:
    """It lives in the loop that made it. Only abort() may be called from elsewhere."""

    def __init__(self, line: socket.socket):
        self.socket, self.peer_pid = line, unix_sockets.peer_pid(line)
        self.inbox: deque[Frames] = deque()
        self.error: BaseException | None = None
        """Why nothing more will arrive."""
        self._loop, self._thread, self._descriptor = asyncio.get_running_loop(), threading.get_ident(), line.fileno()
        self._waiters: list[asyncio.Future[None]] = []
        self._outbox: deque[Any] = deque()
        self._lent: deque[list[memoryview]] = deque()
        """Frames that the peer has yet to fetch."""
        self._unparsed = _NOTHING
        self._awaits_room = False
        self._reader = self._read_records()
        self._pause = _Pause.DATA
        keep_from_children(self)
        self._loop.add_reader(self._descriptor, self._read_on)

    @property
    def is_sending(self) -> bool:
        return bool(self._outbox or self._lent)

    def change(self) -> asyncio.Future[None]:
        """Done when a message has come, all has been sent, or the wire has ended."""
        if self._pause is _Pause.OWNER:
            self._watch_for(_Pause.DATA)
        self._waiters.append(self._loop.create_future())
        return self._waiters[-1]

    def _tell_of_change(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def send(self, frames: Frames, sizes: list[int], bulk: Collection[int]) -> None:
        record, apart, large = wire_format.encode(frames, sizes, bulk)
        if large:
            self._lent.append(views := [ensure_memoryview(frame) for frame in large])
            record += struct.pack(f"<{len(views)}Q", *map(address_of, views))
        self._outbox.append(record)
        self._outbox.extend(map(ensure_memoryview, apart))
        if not self._awaits_room:
            self._write()
        if self._pause is _Pause.OWNER and self.is_sending:
            self._watch_for(_Pause.DATA)

    def _write(self) -> None:
        outbox = self._outbox
        try:
            while outbox:
                sent = self.socket.sendmsg(islice(outbox, _MOST_PIECES), (), socket.MSG_NOSIGNAL)
                while outbox and sent >= len(outbox[0]):
                    sent -= len(outbox.popleft())
                if sent:
                    outbox[0] = memoryview(outbox[0])[sent:]
                    break
        except BlockingIOError:
            pass
        except OSError:  # The reader meets the same end, after what has arrived.
            outbox.clear()
        if bool(outbox) != self._awaits_room:
            self._awaits_room = bool(outbox)
            if outbox:
                self._loop.add_writer(self._descriptor, self._write)
            else:
                self._loop.remove_writer(self._descriptor)
                self._tell_of_change()

    def _watch_for(self, pause: _Pause) -> None:
        before, self._pause = self._pause, pause
        if self.error:
            return
        if pause is _Pause.NEXT_TURN:
            self._loop.call_soon(self._read_on)
        if pause is _Pause.DATA and before is not _Pause.DATA:
            self._loop.add_reader(self._descriptor, self._read_on)
        elif pause is not _Pause.DATA and before is _Pause.DATA:
            self._loop.remove_reader(self._descriptor)

    def _read_on(self) -> None:
        if self.error:
            return
        try:
            pause = next(self._reader)
        except Exception as error:
            self._end(error.with_traceback(None))
        else:
            if pause is not self._pause or pause is _Pause.NEXT_TURN:
                self._watch_for(pause)

    def _read_records(self) -> Generator[_Pause, None, None]:
        while True:
            kind, count, size = wire_format.parse_prefix((yield from self._take(wire_format.PREFIX.size)).tobytes())
            if kind == wire_format.MESSAGE:
                self.inbox.append((yield from self._read_frames(count, size)))
            elif kind == wire_format.FETCHED and self._lent:
                self._lent.popleft()
            else:
                raise wire_format.BadRecord(f"a record of kind {kind!r}")
            if self.inbox or not self.is_sending:
                self._tell_of_change()
            if not self._unparsed:
                self._unparsed = _NOTHING
                yield _Pause.DATA
                # Like TCP, it holds back a peer whose messages nobody reads, unless this end waits for that peer.
                while self.inbox and not self.is_sending:
                    yield _Pause.OWNER

    def _read_frames(self, count: int, size: int) -> Generator[_Pause, None, Frames]:
        frames, awaited = wire_format.parse_body(count, (yield from self._take(size)))
        if any(place == wire_format.ON_GPU for _, place, _ in awaited):
            raise wire_format.BadRecord("GPU memory on a local socket")
        if large := [(index, size) for index, place, size in awaited if place == wire_format.BY_UCX]:
            addresses = struct.unpack(f"<{len(large)}Q", (yield from self._take(8 * len(large))))
            for index, size in large:
                frames[index] = current_ucx().buffers.take(size)
            for _ in peer_memory.read_in_steps(self.peer_pid, addresses, [frames[index] for index, _ in large]):
                yield _Pause.NEXT_TURN
            # A sender that gives up hangs up first, and only then frees its frames.
            if has_hung_up(self.socket):
                raise ConnectionAbortedError("the peer gave up in mid-transfer")
            self._outbox.append(_FETCHED)
            if not self._awaits_room:
                self._write()
        for index, place, size in awaited:
            if place == wire_format.APART:
                frames[index] = yield from self._take(size)
        return frames

    def _take(self, size: int) -> Generator[_Pause, None, memoryview]:
        """The next bytes, in a buffer of their own."""
        buffer = current_ucx().buffers.take(size) if size > _READ_BYTES else memoryview(bytearray(size))
        filled = since_pause = 0
        while True:
            if part := self._unparsed[: size - filled]:
                buffer[filled : filled + len(part)] = part
                filled, self._unparsed = filled + len(part), self._unparsed[len(part) :]
            if filled == size:
                return buffer
            try:
                if size - filled > _READ_BYTES:
                    filled += (received := self.socket.recv_into(buffer[filled:]))
                else:
                    self._unparsed = memoryview(self.socket.recv(_READ_BYTES))
                    received = len(self._unparsed)
            except BlockingIOError:
                since_pause = _TURN_BYTES
            else:
                if not received:
                    raise ConnectionResetError("the peer has closed the connection")
                since_pause += received
            if since_pause >= _TURN_BYTES and filled + len(self._unparsed) < size:
                since_pause = 0
                yield _Pause.DATA

    def abort(self) -> None:
        hang_up(self.socket)
        self.error = self.error or ConnectionAbortedError("the connection was closed")
        self.inbox.clear()
        # Not at once inside the reader either, where the garbage collector may call it.
        is_reading = inspect.getgeneratorstate(self._reader) == inspect.GEN_RUNNING
        if self._loop.is_closed() or (threading.get_ident() == self._thread and not is_reading):
            self._end(self.error)
        else:
            self._loop.call_soon_threadsafe(self._end, self.error)

    def _end(self, error: BaseException) -> None:
        """What has arrived in full can still be read."""
        self.error = self.error or error
        if self.socket.fileno() < 0:
            return
        hang_up(self.socket)
        if not self._loop.is_closed():
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._tell_of_change()
        self.socket.close()
        self._reader.close()
        self._outbox.clear()
        self._lent.clear()
