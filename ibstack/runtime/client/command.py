"""`ibstack exec`, inside the container: prepares the environment so that a bare Client() finds the run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NO_RUN
from ibstack.runtime.client.connection import client_preloads, prepare
from ibstack.runtime.startup.activation import lead_path
from ibstack.runtime.startup.dask_settings import has_own_logging, run_config

_HOOK = Path(__file__).with_name("hook")


def execute(run: RunDirectory, place: str, command: Sequence[str]) -> NoReturn:
    """`place` is INDEX/COUNT for a client of `ibstack run`, which may have queued before the workers."""
    if place == NO_RUN:
        del os.environ["IBSTACK_RUN"]
    else:
        _join(run, place)
    lead_path("PYTHONPATH", _HOOK)
    if door := os.environ.get("IBSTACK_RELAY"):  # Beside it is an `ibstack` that runs on the host.
        lead_path("PATH", Path(door).parent)
    os.environ["IBSTACK_WORKDIR"] = run.record.workdir
    if descriptor := os.environ.get("IBSTACK_HINTS"):  # A child may have another file under that number.
        os.environ["IBSTACK_HINTS"] = f"{descriptor}:{os.fstat(int(descriptor)).st_ino}"
    if command[0] == "bash":
        os.environ.pop("PROMPT_COMMAND", None)  # Apptainer's would set its own prompt
        os.environ["PS1"] = f"({'no run' if place == NO_RUN else run.name}) \\W \\$ "
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise InputError(
            f"cannot run {command[0]} in the image: {error.strerror}.",
            "for a script write `python SCRIPT`; add programs with `ibstack build --from default --pip NAME`.",
        ) from error


def _join(run: RunDirectory, place: str) -> None:
    if not (place or ((last := run.state()) and last.ready) or run.ending()):
        print(f"Waiting for run {run.name} to be ready.", file=sys.stderr, flush=True)
    state = prepare(run, None if place else run.record.spec.startup_timeout, wait=True)
    os.environ.update(DASK_SCHEDULER_ADDRESS=state.address, DASK_CONFIG=str(run.dask_config_file))
    # Not in dask.yaml, which also serves clients that have no ibstack.
    os.environ["DASK_DISTRIBUTED__CLIENT__PRELOAD"] = repr(
        client_preloads(run_config(run).get("distributed.client.preload"))
    )
    if not has_own_logging(run.record.spec):
        os.environ["DASK_DISTRIBUTED__LOGGING"] = repr({"distributed.preloading": "warning"})
    if place:
        os.environ["IBSTACK_CLIENT_INDEX"], os.environ["IBSTACK_CLIENT_COUNT"] = place.split("/")
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # its output is streamed, into a pipe too
