"""`python -m ibstack.runtime.diagnostics.trial PREFIX PROTOCOL PACKAGE...`: whether the runtime works on an environment."""

import json
import logging
import os
import platform
import sys
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, Trial, dotted_release, release_of
from ibstack.core.manifest import RUNTIME_ALONE
from ibstack.core.records import encode
from ibstack.runtime.startup import ucx_library
from ibstack.runtime.startup.activation import activate, lead_path

_MODULES = ("ssl", "ctypes", "distributed", "ibstack.comm.backend", "ibstack.runtime.scheduler.server")


def try_here(protocol: str, needed: list[str]) -> Trial:
    if missing := next((name for name in needed if not find_spec(name)), None):
        return Trial("missing", missing)
    versions = {"python": platform.python_version()}
    for name in ("dask", "distributed", "numpy", "pandas", "pyarrow", "cloudpickle", "msgpack", "tornado"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    release = release_of(versions["distributed"])
    if release < OLDEST_DASK:
        return Trial(
            "unfit", f"Dask {versions['distributed']}, and ibstack needs {dotted_release(OLDEST_DASK)} or later"
        )
    if release != release_of(versions["dask"]):
        return Trial("unfit", "dask {dask} beside distributed {distributed}".format(**versions))
    for name in (*_MODULES, *["numpy"] * ("numpy" in versions)):
        import_module(name)
    if "ucx" in protocol:
        ucx_library.load_module("ib")
    if release > NEWEST_TESTED_DASK:
        from ibstack.runtime.dask_internals.fit import misfits
        from ibstack.runtime.scheduler.server import RunScheduler

        logging.disable(logging.INFO)
        if misfit := next(misfits(RunScheduler), None):
            return Trial("unfit", f"Dask {versions['distributed']}, which is too new for this ibstack: {misfit}")
    return Trial("broken", mixed[0]) if (mixed := ucx_library.mixed_stacks()) else Trial(versions=versions)


def main(prefix: str, protocol: str, *needed: str) -> None:
    if sys.flags.isolated:  # This is still the image's Python.
        activate(Path(prefix))
        lead_path("PYTHONPATH", RUNTIME_ALONE)
        python = f"{prefix}/bin/python"
        os.execv(python, [python, "-P", "-m", "ibstack.runtime.diagnostics.trial", *sys.argv[1:]])
    try:
        trial = try_here(protocol, list(needed))
    except Exception as error:
        trial = Trial("broken", f"{type(error).__name__}: {error}")
    print("\n" + json.dumps(encode(trial)))


if __name__ == "__main__":
    main(*sys.argv[1:])
