"""Folders of the user's own modules, which go first on the path as they do for a plain script."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Every Python under `ibstack exec` imports this module as it starts.
    from ibstack.core.run.files import RunRecord

_LIBRARIES = ("distributed", "numpy.random", "pandas", "dask.array", "dask.dataframe", "ibstack.comm.backend")


def job_module_folders(record: "RunRecord") -> list[str]:
    """The folder that the job has changed to, if it has, and the one from which the run was submitted."""
    has_moved = not (os.path.exists(record.workdir) and os.path.samefile(".", record.workdir))
    return list(filter(None, [os.getcwd() if has_moved else "", record.shared_workdir]))


def module_names(folder: str) -> set[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return set()
    packages = (name for name in names if name.isidentifier() and os.path.exists(f"{folder}/{name}/__init__.py"))
    return {*packages, *(name[:-3] for name in names if name.endswith(".py"))}


def shadows_others(folder: str) -> bool:
    elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    return any(PathFinder.find_spec(name, elsewhere) for name in module_names(folder))


def guard_libraries(folder: str) -> None:
    """Call before the folder goes on the path. What they have imported, a stray random.py can no longer replace."""
    if module_names(folder) & sys.stdlib_module_names:
        for name in _LIBRARIES:
            with suppress(ImportError):
                import_module(name)


def folders_to_share(workdir: str) -> list[str]:
    """Of this client's path. `workdir` is one that every role has already, but last."""
    given = [sys.prefix, sys.base_prefix, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    not_own = tuple(os.path.realpath(folder) + "/" for folder in given)
    first_library = next((i for i, entry in enumerate(sys.path) if entry.endswith("site-packages")), len(sys.path))
    shared = []
    for place, folder in enumerate(map(os.path.realpath, sys.path)):
        is_own = os.path.isdir(folder) and not f"{folder}/".startswith(not_own) and "site-packages" not in folder
        if is_own and (folder != workdir or (place < first_library and shadows_others(folder))):
            shared.append(folder)
    return list(dict.fromkeys(shared))
