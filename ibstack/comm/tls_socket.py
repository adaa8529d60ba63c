"""A TLS socket that moves many records in each system call.

Python's own makes one call for each record of 16 KiB that it writes, and two for each that it reads, which costs more
than the cipher does. This is the same OpenSSL on the same context, so the peer cannot tell.
"""

import fcntl
import mmap
import socket
import ssl
import sys
import termios
import threading
from contextlib import suppress
from typing import Any

_RECORD_BYTES = 2**14
_LEAST_SENT, _MOST_SENT = 2**16, 2**20
# The rest of a socket's buffer goes to the kernel's own records of the packets.
_PAYLOAD_SHARE = 0.85
# OpenSSL's buffer grows to this, and stays so for the life of the connection.
_RECEIVED_BYTES = 2**17


class _Scratch(threading.local):
    """Fresh memory costs more to fault in than to fill."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, 2 * _MOST_SENT, flags=mmap.MAP_PRIVATE)
        self.view = memoryview(self.memory)


_scratch = _Scratch()


def release_scratch() -> None:
    """For when this thread's large messages are over. Between calls it holds nothing."""
    _scratch.memory.madvise(mmap.MADV_DONTNEED)


def _avoid_pacing(line: socket.socket) -> None:
    """On a short link BBR can take large writes for the work of a policer, and slow them tenfold. Anyone may use Reno."""
    with suppress(OSError):
        if line.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class TlsSocket(socket.socket):
    """As much of a non-blocking ssl.SSLSocket as Tornado and Dask use."""

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, server_side: bool, server_hostname: str | None):
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side, server_hostname)
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self.setblocking(False)
        _avoid_pacing(self)
        self.getpeercert, self.cipher = self._tls.getpeercert, self._tls.cipher
        self._unsent: bytes | memoryview = b""
        self._encrypted = 0
        self._is_drained = False

    def do_handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                self._send_handshake()
            except ssl.SSLError:
                with suppress(OSError):
                    self._send_handshake()  # the alert that tells the peer why
                raise
            try:
                if not self._receive():
                    self._incoming.write_eof()
            except BlockingIOError:
                raise ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "the handshake waits for the peer") from None
        self._send_handshake()

    def _send_handshake(self) -> None:
        try:
            self._send_or_keep(bytes(self._unsent) + self._outgoing.read())
        except BlockingIOError:
            raise ssl.SSLWantWriteError(ssl.SSL_ERROR_WANT_WRITE, "the handshake waits for room") from None

    def send(self, data: Any, flags: int = 0) -> int:
        """As with OpenSSL, a call that would block has to be repeated with the same data."""
        if not (records := self._unsent):
            view = memoryview(data)
            records = self._encrypt(view if len(view) <= _LEAST_SENT else view[: self._room()])
        self._send_or_keep(records)
        return self._encrypted

    def _room(self) -> int:
        """What the kernel will take now. More would have to be kept here, for each peer that is slow to read."""
        queued = int.from_bytes(fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        room = int(_PAYLOAD_SHARE * self.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)) - queued
        return max(_LEAST_SENT, min(room - room % _RECORD_BYTES, _MOST_SENT))

    def _encrypt(self, data: memoryview) -> bytes | memoryview:
        write, read = self._tls.write, self._outgoing.read
        self._encrypted = done = write(data[:_RECORD_BYTES])
        if done == len(data):
            return read()
        scratch, end = _scratch.view, 0
        while records := read():
            start, end = end, end + len(records)
            scratch[start:end] = records
            if done < len(data):
                done += write(data[done : done + _RECORD_BYTES])
        self._encrypted = done
        return scratch[:end]

    def _send_or_keep(self, records: bytes | memoryview) -> None:
        sent = 0
        try:
            while sent < len(records):
                sent += super().send(memoryview(records)[sent:])
        finally:
            self._unsent = bytes(records[sent:])

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer)[: nbytes or None]
        while (count := self._decrypt(view)) is None:
            if not self._receive():
                return 0
        return count

    def _decrypt(self, view: memoryview) -> int | None:
        """Returns None if no whole record has come, and 0 if the peer has said goodbye."""
        if self._is_drained:
            return None
        read: Any = self._tls.read
        filled, size = 0, len(view)
        try:
            while filled < size and (count := read(_RECORD_BYTES, view[filled:])):
                filled += count
        except ssl.SSLWantReadError:
            self._is_drained = True
            return filled or None
        return filled

    def _receive(self) -> int:
        scratch = _scratch.view
        count = self._incoming.write(scratch[: super().recv_into(scratch, _RECEIVED_BYTES)])
        self._is_drained = False
        return count


class TlsSocketMaker(ssl.SSLContext):
    """What Tornado is given in place of a context. It has no settings of its own."""

    context: ssl.SSLContext

    @staticmethod
    def of(context: ssl.SSLContext) -> "TlsSocketMaker":
        """A context takes long to make, so each keeps its maker."""
        if not (maker := vars(context).get("ibstack_maker")):
            maker = vars(context)["ibstack_maker"] = TlsSocketMaker(context.protocol)
            maker.context = context
        return maker

    def wrap_socket(  # type: ignore[override]
        self, plain: socket.socket, *, server_side: bool, server_hostname: str | None, **_: Any
    ) -> TlsSocket:
        return TlsSocket(plain, self.context, server_side, server_hostname)
