"""Watches a user's script for the ways in which it can miss its run. It imports nothing that the script does not."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ibstack.runtime.code_folders import guard_libraries

_SAID = "IBSTACK_SAID_LOCAL"
_LOCAL_CLUSTER = (
    "this asks for a local cluster {}. To use the run, call `Client()` with no cluster and no worker options."
)
_SHELL_FOUND_NO_COMMAND = 127
_MISSING = re.compile(r"(?i)no such file|not ?found|does not exist|not exist")


def watch() -> None:
    sys.meta_path.insert(0, _AfterImport())
    if not sys.flags.safe_path:  # type: ignore[attr-defined,unused-ignore]
        is_file = sys.argv[0] not in ("", "-", "-c", "-m")
        guard_libraries(os.path.dirname(os.path.realpath(sys.argv[0])) if is_file else os.getcwd())
    sys.path += [folder for folder in [os.environ.get("IBSTACK_WORKDIR")] if folder]
    stock_hook = sys.excepthook

    def explain(kind: Any, error: BaseException, trace: Any) -> None:
        stock_hook(kind, error, trace)
        with suppress(OSError, ValueError):
            descriptor, inode = map(int, os.environ.get("IBSTACK_HINTS", "").split(":"))
            if os.fstat(descriptor).st_ino == inode:
                hints = _software_hint(error, trace) or _bind_hints(error)
                os.write(descriptor, b"".join(os.fsencode(word) + b"\0" for word in hints))

    if "APPTAINER_CONTAINER" in os.environ or "SINGULARITY_CONTAINER" in os.environ:
        sys.excepthook = explain


def _software_hint(error: BaseException, trace: Any) -> tuple[str, ...]:
    """For a program or a module that the image lacks, in the form of _bind_hints."""
    was_to_run = any(frame.f_code.co_name == "_execute_child" for frame, _ in traceback.walk_tb(trace))
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing = f"the module {error.name}"
    elif isinstance(error, FileNotFoundError) and was_to_run and "/" not in str(error.filename or ""):
        missing = error.filename or "that program"
    elif getattr(error, "returncode", None) == _SHELL_FOUND_NO_COMMAND:
        missing = "that program"
    else:
        return ()
    advice = "With --image none, a run has the node's programs and the prologue's search paths."
    return "/", f"Hint: {missing} is not in the container. {advice}"


def _bind_hints(error: BaseException) -> Iterator[str]:
    """Paths, each with the hint for the case that it exists outside the container. See slurm/hints.sh."""
    text = f"{type(error).__name__}: {error}"[:4096]
    named = [
        getattr(error, "filename", None),
        *(a or b for a, b in re.findall(r"""['"](/[^'"\n]+)|(/[^\s'",:]+)""", text)),
    ]
    for name in named if isinstance(error, FileNotFoundError) or _MISSING.search(text) else ():
        if isinstance(name, str | bytes | os.PathLike):
            folder = path = os.path.realpath(os.fsdecode(name))
            is_here = os.path.exists(path)
            while not os.path.exists(os.path.dirname(folder)):
                folder = os.path.dirname(folder)
            if is_here and isinstance(error, FileNotFoundError):
                folder = path if os.path.isdir(path) else os.path.dirname(path)
                yield from (path, f"Hint: the client sees {path}, but a worker does not. Submit with --bind {folder}.")
            elif not is_here:
                holder = path if folder == path else os.path.dirname(path)  # A file may be about to be written.
                yield from (holder, f"Hint: {holder} exists, but not in the container. Add --bind {folder}.")


def _say_once(words: str) -> None:
    """The variable also silences the workers of a local cluster."""
    if _SAID not in os.environ and "IBSTACK_RUN" in os.environ:
        os.environ[_SAID] = "1"
        run = os.path.basename(os.environ.get("IBSTACK_RUN", ""))
        print(f"ibstack: {words.format(f'on {os.uname().nodename}, not on run {run}')}", file=sys.stderr, flush=True)


def _watch_local_schedulers(callbacks: Any) -> None:
    def on_start(graph: object) -> None:
        with suppress(KeyError, ValueError):  # With a client, a local computation is the script's own choice.
            sys.modules["distributed"].default_client()
            return
        _say_once("Dask is computing {}. First call `client = distributed.Client()`.")

    callbacks.Callback(start=on_start).register()


def _before_init(cls: Any, act: Callable[[Collection[str]], None]) -> None:
    stock = cls.__init__

    @wraps(stock)
    def init(*arguments: Any, **options: Any) -> None:
        act(options)
        stock(*arguments, **options)

    cls.__init__ = init


def _watch_local_clusters(local: Any) -> None:
    def prepare(_: object) -> None:
        from ibstack.comm.tls_streams import clear_errors_on_close

        _say_once(_LOCAL_CLUSTER)
        clear_errors_on_close()  # The run's configuration gives it TLS, on which it could hang as it closes.

    _before_init(local.LocalCluster, prepare)


def _watch_clients(client: Any) -> None:
    """Client takes the options that it does not know for those of a local cluster."""
    import inspect

    known = inspect.signature(client.Client).parameters
    _before_init(client.Client, lambda options: _say_once(_LOCAL_CLUSTER) if set(options) - set(known) else None)


def _refuse_jobqueue(core: Any) -> None:
    def refuse(_: object) -> None:
        from ibstack.core.errors import InputError

        if "IBSTACK_RELAY" in os.environ:
            raise InputError("dask-jobqueue cannot submit from the image.", "write `from ibstack import SLURMCluster`.")
        raise InputError(
            "this script makes a dask-jobqueue cluster, but ibstack has started its workers already.",
            "write `from ibstack import SLURMCluster`, and start it with plain `python`. "
            "Or remove the cluster, and write `Client()` for `Client(cluster)`.",
        )

    _before_init(core.JobQueueCluster, refuse)


_WATCHERS = {
    "dask.callbacks": _watch_local_schedulers,
    "distributed.client": _watch_clients,
    "distributed.deploy.local": _watch_local_clusters,
    "dask_jobqueue.core": _refuse_jobqueue,
}


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _WATCHERS else None
        if spec and spec.loader:
            loader: Any = spec.loader
            stock = loader.exec_module

            def exec_module(module: Any) -> None:
                stock(module)
                _WATCHERS[name](module)

            loader.exec_module = exec_module
        return spec
