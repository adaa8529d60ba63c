"""Tornado's TLS streams, and all that tls-ucx needs of their private parts."""

import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, cast

from distributed.comm.tcp import C_INT_MAX
from tornado.iostream import SSLIOStream

from ibstack.comm.fork_safe_sockets import hang_up, is_kept_from_children


@cache
def clear_errors_on_close() -> None:
    """Python leaves a failed socket's error in OpenSSL's queue, where the next connection takes it for its own."""
    stream_class: Any = SSLIOStream
    stock_close, spare = stream_class.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_fd(stream: SSLIOStream) -> None:
        if is_kept_from_children(stream):
            hang_up(stream.socket)
        stock_close(stream)
        if stream.error:
            with suppress(ssl.SSLError):
                spare.set_ciphers("no such cipher")  # Python has no call that only empties the queue

    stream_class.close_fd = close_fd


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
