"""Keeps one peer's death from closing the TLS connections to others.

When a socket fails, Python leaves the error in OpenSSL's queue for the thread. The next connection that merely has to
wait is then told of that error as if it were its own.
"""

from __future__ import annotations

import ssl
from contextlib import suppress
from functools import cache
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def clear_errors_on_close() -> None:
    stream_class: Any = SSLIOStream
    stock_close, spare = stream_class.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_fd(stream: SSLIOStream) -> None:
        stock_close(stream)
        if stream.error:
            with suppress(ssl.SSLError):
                spare.set_ciphers("no such cipher")  # Python has no call that only empties the queue

    stream_class.close_fd = close_fd
