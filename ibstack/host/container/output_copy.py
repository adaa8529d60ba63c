"""Passes a client's output on, and keeps a copy in the run's logs."""

import fcntl
import os
import pty
import select
import selectors
import termios
import tty
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

_MOST_KEPT = 64 * 2**20
_CUT_OFF = b"\nibstack: this log keeps no more of the stream.\n"
# More than a pipe or a terminal holds.
_READS_AFTER_THE_END = 64


class OutputCopy:
    """One stream of one client. It gets a terminal where ibstack has one, so that colours and progress bars work."""

    def __init__(self, target: int, log: Path):
        self._target, self._log, self._room = target, log, _MOST_KEPT
        self._source, self.inlet = pty.openpty() if os.isatty(target) else os.pipe()
        self.is_open = True
        if os.isatty(target):
            tty.setraw(self.inlet)
            # Python 3.10 has no termios.tcgetwinsize.
            fcntl.ioctl(self.inlet, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))

    def fileno(self) -> int:
        return self._source

    def pass_on(self) -> bool:
        """False at the end. If the reader has gone, the client learns that from its next write."""
        try:
            data = os.read(self._source, 2**16)
            self._keep(data)
            rest = memoryview(data)
            while rest:
                select.select([], [self._target], [])
                rest = rest[os.write(self._target, rest) :]
        except OSError:
            data = b""
        if not data:
            os.close(self._source)
            self.is_open = False
        return bool(data)

    def _keep(self, data: bytes) -> None:
        if data and self._room > 0:
            self._room -= len(data)
            with suppress(OSError), self._log.open("ab") as log:  # A full disk must not stop the script.
                log.write(data if self._room > 0 else data + _CUT_OFF)


def pass_on_until(has_ended: Callable[[], bool], copies: Collection[OutputCopy]) -> None:
    """Not until the streams end: a process that the script has left behind may hold them open."""
    rounds_left = _READS_AFTER_THE_END
    with selectors.PollSelector() as selector:
        for copy in (copy for copy in copies if copy.is_open):
            selector.register(copy, selectors.EVENT_READ, copy)
        while selector.get_map() and rounds_left:
            ended, ready = has_ended(), selector.select(0.1)
            rounds_left = rounds_left - ended if ready or not ended else 0
            for key, _ in ready:
                if not key.data.pass_on():
                    selector.unregister(key.fd)
