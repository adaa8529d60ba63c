"""The role of `ibstack verify`: prints what carried the data on each path. Its argument is the size of a message."""

import json
import sys
from importlib.util import find_spec

from ibstack.core.errors import IbstackError
from ibstack.core.records import encode
from ibstack.runtime.client.joining import connect


def main(run: str, scratch: str, size: str) -> None:
    if not find_spec("numpy"):
        raise IbstackError("verify moves NumPy arrays, and the run's environment has no NumPy.", "install it there.")

    from ibstack.runtime.diagnostics.gpu_transfers import verify_gpus
    from ibstack.runtime.diagnostics.transfers import verify_paths

    with connect(run) as client:
        print(json.dumps(encode(verify_paths(client, int(size)) + verify_gpus(client, int(size)))), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
