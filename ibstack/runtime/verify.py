"""What `ibstack verify` runs in an image: `python -m ibstack.runtime.verify BYTES`."""

import json
import sys
from importlib.util import find_spec

from ibstack.core.errors import IbstackError
from ibstack.core.records import encode
from ibstack.runtime.client.connection import connect

if __name__ == "__main__":
    try:
        if not find_spec("numpy"):
            raise IbstackError(
                "verify moves NumPy arrays, and the run's environment has no NumPy.", "install it there."
            )
        from ibstack.runtime.diagnostics.gpu_transfers import verify_gpus
        from ibstack.runtime.diagnostics.transfers import verify_paths

        with connect() as client:
            size = int(sys.argv[1])
            print(json.dumps(encode(verify_paths(client, size) + verify_gpus(client, size))), flush=True)
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
