"""`ibstack exec`, inside the container: prepares the environment so that a bare Client() finds the run."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.client.connection import prepare
from ibstack.runtime.startup.dask_settings import has_own_logging, run_config


def execute(run: RunDirectory, place: str, command: Sequence[str]) -> NoReturn:
    """`place` is INDEX/COUNT for a client of `ibstack run`, which may have queued before the workers."""
    if not (place or ((last := run.state()) and last.ready) or run.ending()):
        print(f"Waiting for run {run.name} to be ready.", file=sys.stderr, flush=True)
    state = prepare(run, None if place else run.record.spec.startup_timeout, wait=True)
    os.environ.update(DASK_SCHEDULER_ADDRESS=state.address, DASK_CONFIG=str(run.dask_config_file))
    os.environ.update(_preloading(run))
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


def _preloading(run: RunDirectory) -> dict[str, str]:
    """Not in dask.yaml, which also serves clients that have no ibstack."""
    own = run_config(run).get("distributed.client.preload") or []
    preloads = ["ibstack.runtime.client.preload", *([own] if isinstance(own, str) else own)]
    variables = {"DASK_DISTRIBUTED__CLIENT__PRELOAD": repr(preloads)}
    if not has_own_logging(run.record.spec):
        variables["DASK_DISTRIBUTED__LOGGING"] = repr({"distributed.preloading": "warning"})
    return variables
