"""Tornado's TLS streams, and all that tls-ucx needs of their private parts."""

import os
import select
import socket
import ssl
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, cast

from distributed.comm.tcp import C_INT_MAX
from tornado.iostream import SSLIOStream


@cache
def clear_errors_on_close() -> None:
    """Python leaves a failed socket's error in OpenSSL's queue, where the next connection takes it for its own."""
    stream_class: Any = SSLIOStream
    stock_close, spare = stream_class.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_fd(stream: SSLIOStream) -> None:
        if stream in _own_streams:  # A child that a C library has forked still holds the socket open.
            with suppress(OSError):
                socket.socket.shutdown(stream.socket, socket.SHUT_RDWR)
        stock_close(stream)
        if stream.error:
            with suppress(ssl.SSLError):
                spare.set_ciphers("no such cipher")  # Python has no call that only empties the queue

    stream_class.close_fd = close_fd


_own_streams: weakref.WeakSet[SSLIOStream] = weakref.WeakSet()


def keep_from_children(stream: SSLIOStream) -> None:
    """The peer must see the stream's end at once, though a forked child has its descriptor too."""
    _own_streams.add(stream)


def _disown_streams() -> None:
    """In a new child. Or the sockets would outlive a parent that is killed."""
    if _own_streams:
        with open(os.devnull, "rb") as nothing:
            for stream in list(_own_streams):
                if stream.socket and stream.socket.fileno() >= 0:
                    os.dup2(nothing.fileno(), stream.socket.fileno(), inheritable=False)
        _own_streams.clear()


os.register_at_fork(after_in_child=_disown_streams)


def write_pieces(stream: Any, pieces: Iterable[Any]) -> None:
    """As Dask's own back end does: stream.write() would make a future, and try a send, for each piece."""
    for view in pieces:
        for start in range(0, len(view), C_INT_MAX):
            piece = view[start : start + C_INT_MAX]
            stream._write_buffer.append(piece)
            stream._total_write_index += len(piece)
    stream.write(b"")


def unread(stream: Any) -> bytearray:
    return cast(bytearray, stream._read_buffer)


def has_hung_up(stream: Any) -> bool:
    """Asks the kernel, since the loop may not have looked yet."""
    if stream.closed():
        return True
    poll = select.poll()
    poll.register(stream.socket, select.POLLRDHUP)
    return bool(poll.poll(0))
