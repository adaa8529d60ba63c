"""`ibstack exec`, inside the container: prepares the environment so that a bare Client() finds the run."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NO_RUN
from ibstack.core.run.security_loader import install_security_loader
from ibstack.core.run.waiting import wait_for_state
from ibstack.runtime.client.joining import prepare_network
from ibstack.runtime.startup.activation import prepend_to_path

_HOOK = Path(__file__).with_name("hook")


def execute(run: RunDirectory, place: str, command: Sequence[str], python: str) -> NoReturn:
    """`place` is INDEX/COUNT for a client of `ibstack run`, which may have queued before the workers."""
    if place == NO_RUN:
        del os.environ["IBSTACK_RUN"]
    else:
        _lead_to(run, place)
    prepend_to_path("PYTHONPATH", _HOOK)
    if relay := os.environ.get("IBSTACK_RELAY"):  # Beside it is an `ibstack` that runs on the host.
        prepend_to_path("PATH", Path(relay).parent)
    os.environ["IBSTACK_WORKDIR"] = run.record.shared_workdir
    if descriptor := os.environ.get("IBSTACK_HINTS"):  # A child may have another file under that number.
        os.environ["IBSTACK_HINTS"] = f"{descriptor}:{os.fstat(int(descriptor)).st_ino}"
    if command[0] == "bash":
        os.environ.pop("PROMPT_COMMAND", None)  # Apptainer's would set its own prompt
        os.environ["PS1"] = f"({'no run' if place == NO_RUN else run.name}) \\W \\$ "
    if command[0] == "python":  # The run's own may be called python3.
        command = [python, *command[1:]]
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        if not run.record.spec.has_image:
            raise InputError(
                f"cannot run {command[0]}: {error.strerror}.", "for a script write `python SCRIPT`."
            ) from error
        hint = "for a script write `python SCRIPT`. A run with --image none has the node's programs"
        if run.record.has_ibstack_image:
            hint += "; or add one with `ibstack build --from default --conda NAME`"
        raise InputError(f"cannot run {command[0]} in the image: {error.strerror}.", f"{hint}.") from error


def _lead_to(run: RunDirectory, place: str) -> None:
    """A Client then finds the address, and asks the security loader, which joins the run."""
    if not (place or ((last := run.state()) and last.ready) or run.ending()):
        print(f"Waiting for run {run.name} to be ready.", file=sys.stderr, flush=True)
    state = wait_for_state(run, None if place else run.record.spec.startup_timeout, ready=True)
    prepare_network(run, state)
    _configure_dask(run)
    os.environ["DASK_SCHEDULER_ADDRESS"] = state.address
    install_security_loader()
    if place:
        os.environ["IBSTACK_CLIENT_INDEX"], os.environ["IBSTACK_CLIENT_COUNT"] = place.split("/")
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # its output is streamed, into a pipe too


def _configure_dask(run: RunDirectory) -> None:
    """From the command's first line, and for `dask worker` too."""
    import dask.config

    from ibstack.runtime.startup.dask_settings import nested, run_config

    config = run_config(run)
    for key in config:  # Dask would let the shell's variable win.
        os.environ.pop("DASK_" + key.upper().replace(".", "__").replace("-", "_"), None)
    os.environ["DASK_INTERNAL_INHERIT_CONFIG"] = dask.config.serialize(nested(config))
