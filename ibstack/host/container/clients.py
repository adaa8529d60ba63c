"""Runs clients in a run's image."""

import os
import resource
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.run.directory import RunDirectory
from ibstack.core.variables import INTO_CONTAINER, without
from ibstack.host.container.apptainer import Apptainer, Bind, device_query
from ibstack.host.container.mounts import run_binds, script_binds
from ibstack.host.container.output_copy import OutputCopy, pass_on_until

_PARTING_SECONDS = 5
# Inside an salloc, the first keeps a client to its own GPUs.
_FROM_THE_SHELL = ("CUDA_VISIBLE_DEVICES", "IBSTACK_RDMA")


def client_command(run: RunDirectory, command: Sequence[str], place: str = "") -> list[str]:
    record, here = run.record, Path.cwd()
    binds = run_binds(record.spec, run.path, Path(record.workdir), here) + script_binds(command, here)
    # An unchanged script imports Dask and UCX itself, and they would read these.
    masks = [(str(run.path / "empty"), "~/.config/dask"), (os.devnull, "~/ucx.conf"), (os.devnull, "ucx.conf")]
    for source, path in masks:
        target = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(target) and not record.spec.contain:
            binds.append(Bind(source, target, read_only=True))
    container = Apptainer.find().exec_command(binds, contain=record.spec.contain)
    query = device_query(contain=record.spec.contain, gpu=bool(record.spec.gpus_per_node))
    container += subprocess.check_output(query, stdin=subprocess.DEVNULL, text=True).split()
    runtime = [IMAGE_PYTHON, "-I", "-m", "ibstack.runtime", "exec", str(run.path), "", place]
    kept = [f"{name}={os.environ[name]}" for name in _FROM_THE_SHELL if name in os.environ]
    return [*container, "--pwd", str(here), record.image, *(["env", *kept] if kept else []), *runtime, *command]


def client_environment() -> dict[str, str]:
    return without(os.environ, INTO_CONTAINER)


def run_clients(run: RunDirectory, command: Sequence[str], count: int) -> list[int]:
    """Returns their exit statuses, in a shell's terms."""
    processes: list[subprocess.Popen[bytes]] = []
    copies: list[OutputCopy] = []

    def have_ended() -> bool:
        return all(process.poll() is not None for process in processes)

    # Where both lead to one place, one stream keeps their order.
    targets = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        for index in range(count):
            words, stdin = client_command(run, command, f"{index}/{count}"), subprocess.DEVNULL if index else None
            own = [OutputCopy(target, run.logs / f"client-{index}.log") for target in targets]
            processes.append(
                subprocess.Popen(
                    words, stdin=stdin, env=client_environment(), stdout=own[0].inlet, stderr=own[-1].inlet
                )
            )
            for copy in own:
                os.close(copy.inlet)
            copies += own
        pass_on_until(have_ended, copies)
        return [status if (status := process.wait()) >= 0 else 128 - status for process in processes]
    finally:
        if not have_ended():
            _end(processes, copies)


def _end(processes: Sequence[subprocess.Popen[bytes]], copies: Sequence[OutputCopy]) -> None:
    deadline = time.monotonic() + _PARTING_SECONDS
    for process in processes:
        process.terminate()
    pass_on_until(lambda: time.monotonic() > deadline or all(p.poll() is not None for p in processes), copies)
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()


def script_command(script: str, arguments: Sequence[str]) -> list[str]:
    """Python runs it, unless it is an executable of another kind, or `python` itself."""
    if script == "python" and arguments and not os.path.isfile(script):
        return [script, *arguments]
    if not os.path.isfile(script):
        raise InputError(f"the script {script} does not exist.", "give ibstack's options first, then the script.")
    if not script.endswith(".py") and os.access(script, os.X_OK):
        return [os.path.abspath(script), *arguments]
    return ["python", script, *arguments]
