"""Unix sockets that only processes of one account on one node get through.

Their names are abstract, so they need no folder and end with their process. Anyone can see, take or knock at such a
name, so each end asks the kernel for the other's uid before it reads or writes a byte.
"""

import hashlib
import os
import socket
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tornado.netutil import add_accept_handler

from ibstack.comm.fork_safe_sockets import keep_from_children
from ibstack.core.files import read_line

_CREDENTIALS = struct.Struct("iII")
_BACKLOG = 4096


@cache
def _node() -> str:
    """Abstract names belong to a network namespace already."""
    return os.readlink("/proc/self/ns/ipc") if os.path.lexists("/proc/self/ns/ipc") else ""


@cache
def _unknown_uid() -> int:
    """Stands for every account that this user namespace does not map."""
    return int(read_line(Path("/proc/sys/kernel/overflowuid")) or 65534)


def socket_name(*facts: object) -> str:
    return "\0ibstack-" + hashlib.sha256(repr((_node(), *facts)).encode()).hexdigest()[:32]


def _credentials(line: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def peer_pid(line: socket.socket) -> int:
    """0 if this pid namespace does not show it."""
    return _credentials(line)[0]


def _is_own(line: socket.socket) -> bool:
    return _credentials(line)[1] == os.geteuid() != _unknown_uid()


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def connect_as_same_user(name: str) -> socket.socket | None:
    """None unless this account listens there."""
    line = _new_socket()
    if line.connect_ex(name) == 0 and _is_own(line):
        return line
    line.close()
    return None


def claim(name: str) -> socket.socket | None:
    """A listening socket, or None if the name is taken."""
    listener = _new_socket()
    try:
        listener.bind(name)
    except OSError:
        listener.close()
        return None
    listener.listen(_BACKLOG)
    return listener


class SameUserListener:
    """Passes this account's connections on, in the running loop."""

    def __init__(self, listening: socket.socket, admit: Callable[[socket.socket], None]):
        def on_connection(line: socket.socket, _: object) -> None:
            line.setblocking(False)
            admit(line) if _is_own(line) else line.close()

        self.socket = listening
        self._stop_accepting = add_accept_handler(listening, on_connection)
        keep_from_children(self)

    def close(self) -> None:
        self._stop_accepting()
        self.socket.close()
