"""Imports done once a node, before the fork, so that workers share them."""

import inspect
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from distributed import WorkerPlugin

from ibstack.core.errors import IbstackError

_LIBRARIES = ("numpy", "numpy.random", "pandas", "dask.array", "dask.dataframe")
# What distributed would import in each worker, when it first needs it.
_LAZY = (
    "concurrent.futures.thread",
    "distributed.protocol.numpy",
    "distributed.shuffle",
    "encodings.idna",
    "ibstack.runtime.broadcast.holder",
    "tornado.platform.asyncio",
)


class Preloaded(NamedTuple):
    setups: list[ModuleType]
    """The user's modules that have a dask_setup or a dask_teardown."""
    files: list[str]
    """All that the user's modules have imported."""


def preload(protocol: str, extra: Iterable[str]) -> Preloaded:
    import dask.config
    from distributed.comm.registry import get_backend

    from ibstack.runtime.dask_internals.patches import cache_worker_versions

    for name in (*_LIBRARIES, *_LAZY):
        with suppress(ImportError):
            import_module(name)
    get_backend(protocol)
    get_backend("tls")
    cache_worker_versions()
    # The agent reports a lost scheduler once for the node, and an orderly end is no error.
    logging.getLogger("distributed.worker").addFilter(lambda line: "scheduler during heartbeat" not in str(line.msg))
    dask.config.set({"distributed.worker.http.routes": []})
    known, modules = set(sys.modules), list(map(_load, extra))
    files = (vars(module).get("__file__") for name, module in list(sys.modules.items()) if name not in known and module)
    hooked = [module for module in modules if hasattr(module, "dask_setup") or hasattr(module, "dask_teardown")]
    return Preloaded(hooked, list(filter(None, files)))


def _load(name: str) -> ModuleType:
    try:
        spec = spec_from_file_location(Path(name).stem, name) if name.endswith(".py") else None
        if not spec or not spec.loader:
            return import_module(name)
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise IbstackError(
            f"cannot preload {name}: {error!r}.",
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
