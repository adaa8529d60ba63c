"""Lets a peer see the end of a socket at once, though a forked child has its descriptor too."""

import os
import select
import socket
import weakref
from contextlib import suppress
from typing import Any

_holders: weakref.WeakSet[Any] = weakref.WeakSet()


def keep_from_children(holder: Any) -> None:
    """Of anything with a `socket`."""
    _holders.add(holder)


def is_kept_from_children(holder: Any) -> bool:
    return holder in _holders


def _disown_sockets() -> None:
    """In a new child. Or the sockets would outlive a parent that is killed."""
    if _holders:
        with open(os.devnull, "rb") as nothing:
            for holder in list(_holders):
                if holder.socket and holder.socket.fileno() >= 0:
                    os.dup2(nothing.fileno(), holder.socket.fileno(), inheritable=False)
        _holders.clear()


os.register_at_fork(after_in_child=_disown_sockets)


def hang_up(line: socket.socket) -> None:
    """Closing is not enough: a child that a C library has forked still holds the socket open."""
    with suppress(OSError):
        socket.socket.shutdown(line, socket.SHUT_RDWR)


def has_hung_up(line: socket.socket) -> bool:
    """Asks the kernel, since the loop may not have looked yet."""
    poll = select.poll()
    poll.register(line, select.POLLRDHUP)
    return bool(poll.poll(0))
