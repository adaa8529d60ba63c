"""The line to the job script outside the container, which can call Slurm. See slurm/common.sh."""

import asyncio
import fcntl
import itertools
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Answer(NamedTuple):
    status: int
    output: str
    errors: str


class JobScript:
    def __init__(self, scratch: Path):
        self._scratch = scratch
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[int]] = {}
        self._unread = b""
        self._to_script = os.open(scratch / "to-shell", os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(0, self._read)
        with suppress(OSError):  # Room for the log's lines while its file system stalls.
            fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20)

    def _read(self) -> None:
        data = os.read(0, 4096)
        if not data:  # The script is gone, and soon the image will be.
            os.kill(os.getpid(), signal.SIGKILL)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for _, number, status in map(bytes.split, lines):
            if (waiting := self._waiting.pop(int(number), None)) and not waiting.done():
                waiting.set_result(int(status))

    def send_heartbeat(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._to_script, b"alive %d\n" % os.getpid())

    async def call(self, command: Sequence[str]) -> Answer:
        number = next(self._numbers)
        request, output, errors = (self._scratch / f"call.{number}{suffix}" for suffix in ("", ".out", ".err"))
        try:
            request.write_bytes(b"".join(os.fsencode(word) + b"\0" for word in command))
            waiting = self._waiting[number] = asyncio.get_running_loop().create_future()
            os.write(self._to_script, b"call %d\n" % number)
            status = await waiting
            return Answer(status, output.read_text(errors="replace"), errors.read_text(errors="replace").strip())
        except OSError as error:
            return Answer(1, "", str(error))
        finally:
            for path in (request, output, errors):
                with suppress(OSError):
                    path.unlink()
