"""`ibstack exec`, inside the container: prepares the environment so that a bare Client() finds the run."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.client.connection import prepare
from ibstack.runtime.gpu.process import client_variables


def execute(run: RunDirectory, place: str, command: Sequence[str]) -> NoReturn:
    """`place` is INDEX/COUNT for a client of `ibstack run`, which may have queued before the workers."""
    if not (place or ((last := run.state()) and last.ready) or run.ending()):
        print(f"Waiting for run {run.name} to be ready.", file=sys.stderr, flush=True)
    state = prepare(run, None if place else run.record.spec.startup_timeout, wait=True)
    os.environ.update(DASK_SCHEDULER_ADDRESS=state.address, DASK_CONFIG=str(run.dask_config_file))
    os.environ.update(client_variables(run))
    if place:
        os.environ["IBSTACK_CLIENT_INDEX"], os.environ["IBSTACK_CLIENT_COUNT"] = place.split("/")
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # its output is streamed, into a pipe too
    if command[0] == "bash":
        os.environ.pop("PROMPT_COMMAND", None)  # Apptainer's would set its own prompt
        os.environ["PS1"] = f"({run.name}) \\W \\$ "
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise InputError(
            f"cannot run {command[0]} in the image: {error.strerror}.",
            "for a script write `python SCRIPT`; add programs with `ibstack build --from default --pip NAME`.",
        ) from error
