"""Runs clients in a run's image."""

import json
import os
import resource
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.libraries import memory_file
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.run.dashboard_link import LINK_VARIABLE
from ibstack.core.run.directory import RunDirectory
from ibstack.core.variables import INTO_CONTAINER, of_shell, without
from ibstack.host.container.apptainer import Apptainer, Bind, device_query, script_call
from ibstack.host.container.mounts import folder_query, parse_binds, run_binds, script_binds
from ibstack.host.container.output_copy import OutputCopy, pass_on_until
from ibstack.host.dask_files import link_template

_PARTING_SECONDS = 5
# Inside an salloc, the first keeps a client to its own GPUs.
_FROM_THE_SHELL = ("CUDA_VISIBLE_DEVICES", "IBSTACK_RDMA")


def client_command(
    run: RunDirectory, command: Sequence[str], place: str = "", binds: Sequence[str] = (), told: Sequence[str] = ()
) -> list[str]:
    """`told` are NAME=VALUE words for the runtime."""
    record, here, workdir = run.record, Path.cwd(), Path(run.record.workdir)
    spec = replace(record.spec, bind=(*(bind.text() for bind in parse_binds(binds, here)), *record.spec.bind))
    more = [*script_binds(command, here), *(Bind(folder, folder) for folder in record.source_folders)]
    mounts = run_binds(spec, run.path, workdir, here, read_only=record.env_folders, more=more)
    # An unchanged script imports Dask and UCX itself, and they would read these.
    masks = [(str(run.path / "empty"), "~/.config/dask"), (os.devnull, "~/ucx.conf"), (os.devnull, "ucx.conf")]
    for source, path in masks:
        target = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(target) and not spec.contain:
            mounts.append(Bind(source, target, read_only=True))
    container = Apptainer.find().exec_command(mounts, contain=spec.contain)
    if not spec.contain:  # Right after `exec`, so that the other binds lie on top of these.
        container[3:3] = _output([*script_call("folders.sh"), *folder_query(spec, workdir, here)]).split("\0")[:-1]
    container += _output(device_query(contain=spec.contain, gpu=bool(spec.gpus_per_node))).split()
    runtime = [IMAGE_PYTHON, "-I", "-m", "ibstack.runtime", "exec", str(run.path), "", place]
    kept = [*(f"{name}={os.environ[name]}" for name in _FROM_THE_SHELL if name in os.environ), *told]
    kept += [f"{LINK_VARIABLE}={template}" for template in [link_template(spec)] if template]
    return [*container, "--pwd", str(here), record.image, *(["env", *kept] if kept else []), *runtime, *command]


def _output(command: Sequence[str]) -> str:
    return os.fsdecode(subprocess.check_output(command, stdin=subprocess.DEVNULL))


@contextmanager
def side_channels(errors: int = 2) -> Iterator[tuple[list[str], tuple[int, int]]]:
    """The words and descriptors by which one client gets the shell's variables, and sends hints out.

    The variables may be tokens, so they touch neither a disk nor a command line.
    """
    variables, (hints_out, hints_in) = memory_file("variables"), os.pipe()
    os.write(variables, json.dumps(of_shell(os.environ)).encode())
    os.set_inheritable(variables, True)
    os.set_inheritable(hints_in, True)
    subprocess.Popen(script_call("hints.sh"), stdin=hints_out, stdout=subprocess.DEVNULL, stderr=errors)
    try:
        yield [f"IBSTACK_SHELL={variables}", f"IBSTACK_HINTS={hints_in}"], (variables, hints_in)
    finally:
        for descriptor in (variables, hints_out, hints_in):
            os.close(descriptor)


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
            own = [OutputCopy(target, run.logs / f"client-{index}.log") for target in targets]
            with side_channels(own[-1].inlet) as (told, descriptors):
                process = subprocess.Popen(
                    client_command(run, command, f"{index}/{count}", told=told),
                    stdin=subprocess.DEVNULL if index else None,
                    stdout=own[0].inlet,
                    stderr=own[-1].inlet,
                    env=client_environment(),
                    pass_fds=descriptors,
                )
            processes.append(process)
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
        raise InputError(f"the script {script} does not exist.", "check its path; ibstack's options come before it.")
    if not script.endswith(".py") and os.access(script, os.X_OK):
        return [os.path.abspath(script), *arguments]
    return ["python", script, *arguments]
