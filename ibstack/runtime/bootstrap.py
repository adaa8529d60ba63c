"""The `__main__.py` of runtime.zip: `python -I RUNTIME ROLE RUN SCRATCH ...`. Any ibstack of the image comes after it.

A job unpacks the runtime into its scratch folder. So the node compiles each module once, and imports nothing of
ibstack's from the shared file system, where the run's directory may stall or be removed.
"""

import sys
import zipfile

if __name__ == "__main__":
    scratch = sys.argv[3]
    if scratch:
        with zipfile.ZipFile(sys.path[0]) as archive:
            archive.extractall(f"{scratch}/runtime")
        sys.path[0] = f"{scratch}/runtime"

    from ibstack.runtime.launcher import main

    main(*sys.argv[1:])
