"""The role that `submit` starts first: prints whether the runtime works on this Python and its Dask."""

import json
import logging
import platform
import sys
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, Trial, dotted_release, release_of
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.spec import Spec

_MODULES = ("ssl", "ctypes", "distributed", "ibstack.comm.backend", "ibstack.runtime.scheduler.server")


def _needed_packages(spec: Spec) -> list[str]:
    needed = ["dask", "distributed"]
    if spec.protocol == "ucx":
        needed.append("distributed_ucxx")
    if spec.has_gpus:
        needed.append("dask_cuda")
    return needed


def _import_modules() -> None:
    """An environment that was made for the host may lack a library in the image."""
    for name in _MODULES:
        import_module(name)
    if find_spec("numpy"):
        import_module("numpy")


def try_here(spec: Spec) -> Trial:
    if missing := [name for name in _needed_packages(spec) if not find_spec(name)]:
        return Trial("missing", " ".join(missing))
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
    if spec.has_image:
        _import_modules()
    if release > NEWEST_TESTED_DASK:
        from ibstack.runtime.dask_internals.compatibility import incompatibilities
        from ibstack.runtime.scheduler.server import RunScheduler

        logging.disable(logging.INFO)
        if misfit := next(incompatibilities(RunScheduler), None):
            return Trial("unfit", f"Dask {versions['distributed']}, which is too new for this ibstack: {misfit}")
    return Trial(versions=versions)


def main(run: str, scratch: str) -> None:
    try:
        trial = try_here(RunDirectory(Path(run)).record.spec)
    except Exception as error:
        trial = Trial("broken", f"{type(error).__name__}: {error}")
    print("\n" + json.dumps(encode(trial)))


if __name__ == "__main__":
    main(*sys.argv[1:])
