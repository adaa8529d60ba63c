"""Ends a run with the process that owns it. It is a process of its own, so that it outlives a `kill -9`."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_line
from ibstack.core.libraries import own_module
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Ending
from ibstack.host.runs import lifecycle

_LOOK_SECONDS = 2


def _birth_of(pid: int) -> str:
    """Tells a process from a later one with its number. Empty once it has ended, though nobody has waited for it."""
    fields = read_line(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""


def watch_owner(run: RunDirectory, pid: int) -> None:
    run.owned_file.touch()
    _start_detached([*own_module(__name__), str(run.path), str(pid), _birth_of(pid) or "gone"])


def keep_in_use(run: RunDirectory, pid: int) -> None:
    """The run is not idle while that process lives, though it may have no client just now."""
    loop = 'while kill -0 "$1" && [ ! -e "$2" ] && touch "$3"; do sleep 2; done'
    _start_detached(["bash", "-c", loop, "ibstack", str(pid), str(run.end_file), str(run.awaited_file)])


def _start_detached(words: list[str]) -> None:
    """Neither in the caller's process group nor its child: Jupyter kills both with a kernel."""
    nothing = subprocess.DEVNULL
    subprocess.run(["setsid", "--fork", *words], stdin=nothing, stdout=nothing, stderr=nothing, cwd="/", check=True)


def end_with_owner(run: RunDirectory, pid: int) -> None:
    """Names a child of the owner that must not outlive it."""
    with suppress(OSError), run.owned_file.open("a") as file:
        print(pid, _birth_of(pid), file=file)


def _with_descendants(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in read_line(children).split():
            yield from _with_descendants(int(child))


def end_children(run: RunDirectory) -> None:
    named = (line.partition(" ") for line in read_line(run.owned_file).splitlines())
    scripts = [int(pid) for pid, _, birth in named if birth and _birth_of(int(pid)) == birth]
    births = {member: _birth_of(member) for pid in scripts for member in _with_descendants(pid)}

    def send(number: int, pids: Iterable[int]) -> None:
        for pid in (pid for pid in pids if _birth_of(pid) == births[pid]):
            with suppress(OSError):
                os.kill(pid, number)

    if scripts:  # They can tidy up only while their containers' helpers last.
        send(signal.SIGTERM, scripts)
        time.sleep(_LOOK_SECONDS)
        send(signal.SIGKILL, births)


def _watch(run: RunDirectory, pid: int, birth: str) -> None:
    while _birth_of(pid) == birth:
        if run.has(run.end_file) or not run.path.exists():
            return
        run.keep_from_idling()  # So only the loss of this whole host lets the run reach its idle_timeout.
        time.sleep(_LOOK_SECONDS)
    run.keep_from_idling()  # Or a short idle_timeout could run out while the script tidies up.
    end_children(run)
    for pause in (0, 10, 60, 300):  # Slurm may be down.
        time.sleep(pause)
        try:
            return lifecycle.stop(run, Ending.because("owner-gone", "the program that made it has ended"))
        except IbstackError:
            continue


if __name__ == "__main__":
    _watch(RunDirectory(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
