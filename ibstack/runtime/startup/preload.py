"""Libraries are imported once a node, before the fork. The user's preloads are imported in each worker, as in Dask."""

import ast
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from distributed import WorkerPlugin

from ibstack.core.errors import IbstackError

_LIBRARIES = ("numpy", "numpy.random", "pandas", "dask.array", "dask.dataframe")
# They count against each worker's limit, and under a smaller one would leave no room for tasks that never use them.
_ROOM_FOR_LIBRARIES = 256 * 2**20
# What distributed would import in each worker, when it first needs it.
_LAZY = (
    "concurrent.futures.thread",
    "distributed.protocol.numpy",
    "distributed.shuffle",
    "encodings.idna",
    "ibstack.runtime.broadcast.holder",
    "tornado.platform.asyncio",
)

# Any other module may make a random generator, a connection or a name at import, which forked workers would then share.
_SAFE_TO_FORK = "astropy cftime dask h5py matplotlib netCDF4 numpy pandas pyarrow scipy skimage sklearn xarray zarr"


def import_libraries(protocol: str, preloads: Iterable[str], worker_memory: int = 0) -> None:
    """Those that every worker needs, and the well-known ones that the preloads are or import.

    `worker_memory` is the limit of each worker, or 0 for none.
    """
    import dask.config
    from distributed.comm.registry import get_backend

    from ibstack.runtime.dask_internals.patches import cache_worker_versions

    libraries = () if 0 < worker_memory < _ROOM_FOR_LIBRARIES else _LIBRARIES
    for name in (*libraries, *_LAZY):
        with suppress(ImportError):
            import_module(name)
    for name in (name for preload in preloads for name in _imports_of(preload)):
        if name.partition(".")[0] in _SAFE_TO_FORK.split():
            with suppress(Exception):  # The worker's own import reports it.
                import_module(name)
    get_backend(protocol)
    get_backend("tls")
    cache_worker_versions()
    # The agent reports a lost scheduler once for the node, and an orderly end is no error.
    logging.getLogger("distributed.worker").addFilter(lambda line: "scheduler during heartbeat" not in str(line.msg))
    dask.config.set({"distributed.worker.http.routes": []})


def _imports_of(preload: str) -> Iterator[str]:
    """Its own name, and those at the top of its file. Nothing of it is run."""
    with suppress(Exception):
        file = preload
        if not preload.endswith(".py"):
            yield preload
            spec = find_spec(preload.partition(".")[0])
            file = spec.origin if spec and spec.origin else ""
        for statement in ast.parse(Path(file).read_bytes()).body:
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                yield statement.module


def load_preloads(preloads: Iterable[str]) -> list[ModuleType]:
    """Returns those that have a dask_setup or a dask_teardown."""
    modules = list(map(_load, preloads))
    return [module for module in modules if hasattr(module, "dask_setup") or hasattr(module, "dask_teardown")]


def _load(name: str) -> ModuleType:
    try:
        spec = spec_from_file_location(Path(name).stem, name) if name.endswith(".py") else None
        if not spec or not spec.loader:
            return import_module(name)
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise IbstackError(
            f"cannot preload {Path(name).name}: {error!r}.",
            "name a module of the image or of the submitting folder, or a .py file that the nodes can see.",
        ) from error
    return module


class SetupPlugin(WorkerPlugin):
    """Calls dask_setup and dask_teardown, as Dask does for its own preload scripts."""

    name = "ibstack-preload"

    def __init__(self, modules: list[ModuleType]):
        self.modules = modules

    async def setup(self, worker: Any) -> None:
        await self._call("dask_setup", worker)

    async def teardown(self, worker: Any) -> None:
        await self._call("dask_teardown", worker)

    async def _call(self, hook: str, worker: Any) -> None:
        for module in self.modules:
            if hasattr(module, hook) and inspect.isawaitable(result := getattr(module, hook)(worker)):
                await result
