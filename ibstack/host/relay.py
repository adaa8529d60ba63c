"""Lets a kernel run commands on its host, as ssh would: the image has neither Slurm nor Apptainer.

The way is a Unix socket in a folder that only the account can enter. Under `contain` it takes only Slurm's commands, and
those of ibstack that submit and watch runs.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ibstack.core.libraries import own_module
from ibstack.core.records import decode, encode
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.variables import Owner, is_owned, without

RELAY_VARIABLE = "IBSTACK_RELAY"
_CONFINEMENT_VARIABLE = "IBSTACK_CONFINED"
_NOT_FOUND = 127
_CONFINED_SUBCOMMANDS = ("--help", "--version", "config", "logs", "report", "scale", "status", "stop", "submit")
_ORDERS_MODULE = "ibstack.host.runs.python_submit"


@dataclass(frozen=True)
class Call:
    """It comes with the caller's three streams, and the answer is the exit status."""

    words: tuple[str, ...]
    """`python -m MODULE` means the host's ibstack."""
    folder: str
    variables: dict[str, str]


def is_available() -> bool:
    return os.path.exists(os.environ.get(RELAY_VARIABLE, ""))


def on_host(words: Sequence[str]) -> list[str]:
    """The command that runs these words on the host, wherever this process is."""
    return [*own_module(__name__), *words] if is_available() else list(words)


def confinement() -> SlurmSettings | None:
    """The only commands that this process may run, if a kernel under `contain` has started it."""
    text = os.environ.get(_CONFINEMENT_VARIABLE)
    return decode(SlurmSettings, json.loads(text)) if text else None


def is_slurm_command(words: Sequence[str], slurm: SlurmSettings) -> bool:
    programs = (getattr(slurm, field.name) for field in fields(slurm) if field.name.endswith("_command"))
    return any(tuple(words[: len(program)]) == program for program in programs)


def _is_allowed(words: Sequence[str], slurm: SlurmSettings) -> bool:
    if tuple(words[:3]) == ("python", "-m", "ibstack"):
        writes_a_file = any(word.startswith("--html") for word in words)
        return len(words) == 3 or (words[3] in _CONFINED_SUBCOMMANDS and not writes_a_file)
    return tuple(words) == ("python", "-m", _ORDERS_MODULE) or is_slurm_command(words, slurm)


@contextmanager
def serving(spec: Spec) -> Iterator[Path]:
    """Gives the socket's path. It is under /tmp, since a long TMPDIR would not fit a socket's name."""
    # Slurm's commands come with the cluster's name, which the caller adds again.
    commands = {f.name: getattr(spec.slurm, f.name) for f in fields(spec.slurm) if f.name.endswith("_command")}
    plain: Any = {name: tuple(w for w in words if not w.startswith("--clusters=")) for name, words in commands.items()}
    limits = SlurmSettings(**plain) if spec.contain else None
    with (
        tempfile.TemporaryDirectory(prefix="ibstack-", dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(path := f"{folder}/host")
        listener.listen()
        threading.Thread(target=_accept_all, args=(listener, limits), daemon=True).start()
        yield Path(path)


def _accept_all(listener: socket.socket, limits: SlurmSettings | None) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=_answer, args=(listener.accept()[0], limits), daemon=True).start()


def _answer(line: socket.socket, limits: SlurmSettings | None) -> None:
    with line, suppress(OSError, ValueError):
        _, streams, _, _ = socket.recv_fds(line, 1, 3)
        try:
            with line.makefile() as reader:
                process = _start(decode(Call, json.loads(reader.readline())), streams, limits)
        finally:
            for stream in streams:
                os.close(stream)
        if process:
            threading.Thread(target=_interrupt_on_hang_up, args=(line, process), daemon=True).start()
        status = process.wait() if process else _NOT_FOUND
        line.sendall(b"%d\n" % (status if status >= 0 else 128 - status))


def _start(call: Call, streams: Sequence[int], limits: SlurmSettings | None) -> subprocess.Popen[bytes] | None:
    stdin, stdout, stderr = streams
    if limits and not _is_allowed(call.words, limits):
        allowed = ", ".join(name for name in _CONFINED_SUBCOMMANDS if name.isalpha())
        os.write(stderr, f"Under `contain` the host runs only Slurm's commands, and ibstack's {allowed}.\n".encode())
        return None
    words = [*own_module(call.words[2]), *call.words[3:]] if call.words[:2] == ("python", "-m") else call.words
    # The host's own PATH and the like, and the rest as the caller has it now.
    hosts = (Owner.NODE, Owner.HOST_SOFTWARE, Owner.LOCALE)
    variables = {name: value for name, value in os.environ.items() if is_owned(name, *hosts)}
    variables |= without(call.variables, Owner.RUN, *hosts)
    if limits:  # The caller's could name other settings files, or plugins for Slurm's commands.
        variables = without(os.environ, Owner.RUN) | {_CONFINEMENT_VARIABLE: json.dumps(encode(limits))}
    if run := call.variables.get("IBSTACK_RUN"):  # The kernel's run is the one that its commands mean.
        variables["IBSTACK_RUN"] = run
    try:
        return subprocess.Popen(words, stdin=stdin, stdout=stdout, stderr=stderr, cwd=call.folder, env=variables)
    except OSError as error:
        os.write(stderr, f"cannot run {words[0]} on the host: {error}\n".encode())
        return None


def _interrupt_on_hang_up(line: socket.socket, process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        line.recv(1)
    process.send_signal(signal.SIGINT)


def call_host(words: Sequence[str]) -> int:
    """With this process's streams. Returns the exit status."""
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(os.environ[RELAY_VARIABLE])
        socket.send_fds(line, [b"."], [0, 1, 2])
        line.sendall(json.dumps(encode(Call(tuple(words), os.getcwd(), dict(os.environ)))).encode() + b"\n")
        try:
            return int(line.recv(16) or 1)
        except KeyboardInterrupt:  # Hanging up passes it on.
            return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(call_host(sys.argv[1:]))
