"""Gives a role its variables and starts its Python, since the loader and the interpreter read theirs only at start.

That Python runs this module too, with the role's module as its first argument.
"""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Ending, Failure
from ibstack.core.slurm.jobs import Array
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.variables import enter_environment

_CHANGED = "its Python's packages have changed since the run was submitted, or differ on that node. Put them back."


def launch(role: str, run: RunDirectory, scratch: str, arguments: tuple[str, ...]) -> None:
    """`role` is exec, or a module of ibstack.runtime."""
    raise_limits()
    python = enter_environment(run, role, Path(scratch) if scratch else None)
    if role == "exec":
        from ibstack.runtime.client.command import execute

        execute(run, arguments[0], arguments[1:], python)
    module = f"ibstack.runtime.{role}"
    try:
        os.execv(python, [python, "-P", "-m", "ibstack.runtime.launcher", module, str(run.path), scratch, *arguments])
    except OSError as error:
        raise IbstackError(f"cannot start {python}: {error.strerror}.", _CHANGED) from error


def main(role: str, run_path: str, scratch: str, *arguments: str) -> None:
    run = RunDirectory(Path(run_path))
    with _reporting_failure(role, run, arguments):
        launch(role, run, scratch, arguments)


def _run_module(module: str, run_path: str, scratch: str, *arguments: str) -> None:
    del sys.argv[1]
    with _reporting_failure(module.removeprefix("ibstack.runtime."), RunDirectory(Path(run_path)), arguments):
        runpy.run_module(module, run_name="__main__", alter_sys=True)


@contextmanager
def _reporting_failure(role: str, run: RunDirectory, arguments: Sequence[str]) -> Iterator[None]:
    """For what stops a role before it can report for itself."""
    try:
        yield
    except ImportError as error:
        traceback.print_exc()
        _record(role, run, arguments, Failure(f"{type(error).__name__}: {error}.", _CHANGED))
        sys.exit(1)
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        _record(role, run, arguments, Failure.of(error))
        sys.exit(error.exit_status)


def _record(role: str, run: RunDirectory, arguments: Sequence[str], failure: Failure) -> None:
    with suppress(OSError):
        if role == "agent":
            number, group, tasks, width, workers, index = arguments[:6]
            node = Array(int(number), group, int(tasks), int(width), int(workers)).node_id(int(index))
            write_record(run.nodes / f"{node}.json", failure)
        elif role == "scheduler":
            reason = f"the scheduler on {os.environ.get('IBSTACK_HOST')} could not start: {failure.error}"
            run.end(Ending.because("scheduler-failed", reason, failure.hint, "scheduler.log"))


if __name__ == "__main__":
    _run_module(*sys.argv[1:])
