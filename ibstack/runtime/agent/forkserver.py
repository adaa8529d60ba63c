"""A process that has done the imports, has no threads, and does nothing but fork workers for the agent."""

import ctypes
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NoReturn

from ibstack.core.records import Record, decode, encode
from ibstack.core.run.files import Failure

_PR_SET_PDEATHSIG = 1
_MESSAGE_BYTES = 2**17
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class ForkRequest:
    slot: int
    name: str
    cpus: list[int]
    directory: str


@dataclass(frozen=True)
class WorkerEvent:
    slot: int
    kind: Literal["forked", "joined", "worked", "failed", "exited"]
    pid: int = 0
    status: int = 0
    failure: Failure | None = None


def send(channel: socket.socket, message: ForkRequest | WorkerEvent | Failure) -> None:
    with suppress(BrokenPipeError, ConnectionError):
        channel.send(json.dumps(encode(message)).encode())


def receive(channel: socket.socket, kind: type[Record]) -> Record | None:
    """None once the other end has closed."""
    try:
        data = channel.recv(_MESSAGE_BYTES)
    except ConnectionError:
        return None
    return decode(kind, json.loads(data)) if data else None


def start(run_worker: Callable[[ForkRequest, socket.socket], int]) -> socket.socket:
    """Returns the agent's end of the channel, on which server and workers send events by slot."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if server := os.fork():
        theirs.close()
        # A newer server may take its place.
        threading.Thread(target=os.waitpid, args=(server, 0), daemon=True).start()
        return ours
    ours.close()
    become_server(theirs, run_worker)


def become_server(channel: socket.socket, run_worker: Callable[[ForkRequest, socket.socket], int]) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _exit_with(lambda: _serve(channel, run_worker))


def _exit_with(body: Callable[[], int]) -> NoReturn:
    status = 1
    try:
        status = body()
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _serve(channel: socket.socket, run_worker: Callable[[ForkRequest, socket.socket], int]) -> int:
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    slots: dict[int, int] = {}

    def become_worker(request: ForkRequest) -> int:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(woken)
        os.close(waker)
        # A group of its own, so that what its tasks start goes with it.
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return run_worker(request, channel)

    while True:
        readable = select.select([channel.fileno(), woken], [], [])[0]
        if woken in readable:
            os.read(woken, 4096)
            while slots and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                kill_group(ended[0])
                if ended[0] in slots:
                    send(
                        channel, WorkerEvent(slots.pop(ended[0]), "exited", status=os.waitstatus_to_exitcode(ended[1]))
                    )
        if channel.fileno() in readable:
            request = receive(channel, ForkRequest)
            if request is None:
                for pid in slots:
                    kill_group(pid)
                return 0
            pid = os.fork()
            if not pid:
                _exit_with(lambda: become_worker(request))  # noqa: B023
            slots[pid] = request.slot
            send(channel, WorkerEvent(request.slot, "forked", pid))


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
