"""Runs clients in a run's image."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.rundir import RunDirectory
from ibstack.host.apptainer import Apptainer, Bind
from ibstack.host.mounts import run_binds, script_binds


def client_command(run: RunDirectory, command: Sequence[str], place: str = "") -> list[str]:
    record, here = run.record, Path.cwd()
    binds = run_binds(record.spec, run.path, Path(record.workdir), here) + script_binds(command, here)
    # An unchanged script imports Dask and UCX itself, and they would read these.
    masks = [
        (str(run.path / "empty"), "~/.config/dask"),
        (os.devnull, "~/ucx.conf"),
        (os.devnull, "ucx.conf"),
    ]
    for source, path in masks:
        target = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(target) and not record.spec.contain:
            binds.append(Bind(source, target, read_only=True))
    if record.spec.contain and os.path.isdir("/dev/infiniband"):
        binds.append(Bind("/dev/infiniband", "/dev/infiniband"))
    gpu = bool(record.spec.gpus_per_node) and os.path.exists("/dev/nvidiactl")
    container = Apptainer.find().exec_command(binds, contain=record.spec.contain, gpu=gpu)
    runtime = [IMAGE_PYTHON, "-I", "-m", "ibstack.runtime", "exec", str(run.path), "", place]
    return [*container, "--pwd", str(here), record.image, *runtime, *command]


def client_environment() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("APPTAINERENV_", "SINGULARITYENV_"))
    }


def run_clients(run: RunDirectory, command: Sequence[str], count: int) -> int:
    """Returns the first exit status that is not 0, in a shell's terms."""
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(count):
            processes.append(
                subprocess.Popen(client_command(run, command, f"{index}/{count}"), env=client_environment())
            )
        statuses = [process.wait() for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return next((status if status > 0 else 128 - status for status in statuses if status), 0)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """So that a closed terminal or a kill still stops the cluster."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # the stopping has begun
