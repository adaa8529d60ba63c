"""The entry point in a container: `python -I -m ibstack.runtime ROLE RUN SCRATCH ...`.

It sets the environment and starts Python again, since the loader and the interpreter read theirs only at start.
"""

import os
import sys
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.startup.certificate import write_certificate
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.variables import enter_environment


def main(role: str, run_path: str, scratch: str, *arguments: str) -> None:
    run = RunDirectory(Path(run_path))
    raise_limits()
    python = enter_environment(run, role, Path(scratch) if scratch else None)
    if role == "exec":
        from ibstack.runtime.client.command import execute

        execute(run, arguments[0], arguments[1:])
    if role == "scheduler":
        write_certificate(run.key_file)
    os.execv(python, [python, "-P", "-m", f"ibstack.runtime.{role}", run_path, scratch, *arguments])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
