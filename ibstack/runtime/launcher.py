"""Gives a role its variables and starts its Python, since the loader and the interpreter read theirs only at start."""

import os
import sys
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.startup.certificate import write_certificate
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.variables import enter_environment


def launch(role: str, run: RunDirectory, scratch: str, arguments: tuple[str, ...]) -> None:
    """`role` is exec, or a module of ibstack.runtime."""
    raise_limits()
    python = enter_environment(run, role, Path(scratch) if scratch else None)
    if role == "exec":
        from ibstack.runtime.client.command import execute

        execute(run, arguments[0], arguments[1:])
    if role == "scheduler":
        write_certificate(run.key_file)
    os.execv(python, [python, "-P", "-m", f"ibstack.runtime.{role}", str(run.path), scratch, *arguments])


def main(role: str, run_path: str, scratch: str, *arguments: str) -> None:
    try:
        launch(role, RunDirectory(Path(run_path)), scratch, arguments)
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
