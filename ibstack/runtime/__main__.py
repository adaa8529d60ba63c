"""The entry point in a container: `python -I -m ibstack.runtime ROLE RUN SCRATCH ...`.

It sets the environment and starts Python again, since the loader and the interpreter read theirs only at start.
"""

import os
import sys
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.startup.environment import job_variables, raise_limits


def main(role: str, run_path: str, scratch: str, *arguments: str) -> None:
    run = RunDirectory(Path(run_path))
    raise_limits()
    os.environ.update(job_variables(run, role, Path(scratch) if scratch else None))
    if role == "exec":
        from ibstack.runtime.client.command import execute

        execute(run, arguments[0], arguments[1:])
    os.execv(sys.executable, [sys.executable, "-P", "-m", f"ibstack.runtime.{role}", run_path, scratch, *arguments])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
