"""Commands in the image that can reach the host's Slurm: a Jupyter kernel, and any under `exec --no-run`."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory, all_runs, find_run, runs_index
from ibstack.core.run.files import NO_RUN
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.host import relay
from ibstack.host.container.clients import client_variables
from ibstack.host.container.mounts import check_sources
from ibstack.host.container.roles import role_command, runtime_of
from ibstack.host.runs import lifecycle
from ibstack.host.runs.run_record import new_record, temporary_run_directory, with_image


def is_kernel(command: Sequence[str]) -> bool:
    return list(command[:3]) == ["python", "-m", "ipykernel_launcher"]


def run_for_kernel(name: str | None) -> RunDirectory | None:
    """The named run, or else the only live one. One that ends with another program is not taken unasked."""
    lifecycle.cancel_leftover_jobs()
    try:
        asked = name or os.environ.get("IBSTACK_RUN")
        live = [run for run in ([find_run(asked)] if asked else all_runs()) if not run.ending()]
    except InputError:
        return None
    live = [run for run in live if asked or not (run.owned_file.exists() or run.is_stale(run.state()))]
    return live[0] if len(live) == 1 else None


def run_alone(spec: Spec, command: Sequence[str]) -> int:
    check_sources(spec, Path.cwd())
    record = with_image(new_record(spec, NO_RUN), Site())
    if record.why_no_image:
        print(f"Note: This runs with no image, because {record.why_no_image}", file=sys.stderr, flush=True)
    with temporary_run_directory(record) as run:
        return run_with_relay(run, command, NO_RUN)


def run_with_relay(run: RunDirectory, command: Sequence[str], place: str = "", binds: Sequence[str] = ()) -> int:
    """Returns the command's exit status, in a shell's terms."""
    # The runs that it will submit have to be seen from inside.
    folders = [runs_index(), *(Path(name).expanduser().absolute() for name in [run.record.spec.runs_dir] if name)]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    with relay.serving(run.record.spec) as socket, client_variables(run) as (variables, hints):
        _write_host_command(run, socket.parent / "ibstack")  # The runtime puts its folder on PATH.
        words = role_command(run, "exec", place, *command, binds=(*binds, *map(str, (*folders, socket.parent))))
        process = subprocess.Popen(words, env=variables | {relay.RELAY_VARIABLE: str(socket)}, pass_fds=[hints])
        # The terminal sends it to the command too. Were it ignored, the relay's children would ignore it as well.
        signal.signal(signal.SIGINT, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda caught, _: process.send_signal(caught))
        status = process.wait()
    return status if status >= 0 else 128 - status


def _write_host_command(run: RunDirectory, file: Path) -> None:
    """An `ibstack` for the container, which runs the host's."""
    words = ["env", f"PYTHONPATH={runtime_of(run)}", run.record.python, "-P", "-s", "-m", relay.__name__]
    file.write_text(f'#!/bin/sh\nexec {shlex.join(words)} python -m ibstack "$@"\n')
    file.chmod(0o700)
