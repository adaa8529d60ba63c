"""Runs a batch on a worker. This module travels by value and imports no ibstack, since a stock worker has none."""

from __future__ import annotations

import asyncio
import hashlib
import importlib.util
import io
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import cloudpickle
import psutil
from distributed import get_worker

# A file server's clock may differ from the node's.
_CLOCK_SECONDS = 5


class BatchOrder(NamedTuple):
    """It travels as a plain tuple, as does an Outcome."""

    sweep: str
    """Names the sweep's events and its metadata on the scheduler."""
    number: int
    slot: str
    """Under this name in the metadata, the batch leaves its number as it begins."""
    seconds: float
    """After these it begins no further input."""
    runs_alone: bool
    modules: dict[str, str]
    """The user's modules under which the results will be kept, with the digests of their files."""
    classes: frozenset[str]
    """Those that the client has sent by value. Results name them, so that they come back as the client's own."""
    inputs: bytes


class Outcome(NamedTuple):
    kind: str
    """done; lost, if the batch had begun on another worker; or unusable, if no batch could run."""
    results: bytes = b""
    """A list, with None for each input that failed. It ends early if the time ran out."""
    failures: bytes = b""
    """A list of each one's place, exception and traceback."""
    seconds: float = 0
    reason: str = ""


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def digest_of_file(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


class Function:
    """The user's function, unpickled when it is first needed. As a task's result, it serves all of a worker's batches."""

    def __init__(self, pickled: bytes):
        self._pickled, self._loaded = pickled, None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pickled,)

    def __sizeof__(self) -> int:
        return 2 * len(self._pickled)

    def load(self, values: Sequence[Any]) -> Any:
        """`values` are those of the Futures that it holds."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return values[place]

        if self._loaded is None:
            self._loaded = Unpickler(io.BytesIO(self._pickled)).load()
        return self._loaded


class _Gate:
    """Lets a worker's batches run together, or one alone. Only an input that ran alone can be blamed for a death."""

    def __init__(self) -> None:
        self.entry_lock, self._changed, self._inside = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def entered(self, *, alone: bool) -> Iterator[None]:
        if alone:
            with self.entry_lock, self._changed:
                self._changed.wait_for(lambda: not self._inside)
                yield
            return
        with self.entry_lock, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()


def run_batch(pickled_order: bytes, function: bytes | Function, *values: Any) -> tuple[Any, ...]:
    order, worker = BatchOrder(*pickle.loads(pickled_order)), get_worker()
    gates, lock, checked = vars(worker).setdefault("sweep_state", (weakref.WeakValueDictionary(), threading.Lock(), {}))
    with lock:
        gate = gates.setdefault(order.sweep, _Gate())
    with gate.entered(alone=order.runs_alone):
        if _exchange_mark(worker, order, order.number) == order.number:
            # Dask would run it again until it had killed several workers. The client splits it instead.
            return tuple(Outcome("lost"))
        try:
            with lock:
                _use_modules(order.modules, checked)
            loaded = (Function(function) if isinstance(function, bytes) else function).load(values)
        except Exception as error:
            return tuple(Outcome("unusable", reason=f"{type(error).__name__}: {error}"))
        outcome = _run_inputs(loaded, pickle.loads(order.inputs), order, worker)
        if order.runs_alone:  # It is not to blame if the next batch kills the worker before this result is fetched.
            _exchange_mark(worker, order, None)
        return tuple(outcome)


def _exchange_mark(worker: Any, order: BatchOrder, mark: int | None) -> int | None:
    async def exchange() -> Any:
        before = await worker.scheduler.get_metadata(keys=[order.sweep, order.slot], default=None)
        await worker.scheduler.set_metadata(keys=[order.sweep, order.slot], value=mark)
        return before

    before: int | None = asyncio.run_coroutine_threadsafe(exchange(), worker.loop.asyncio_loop).result()
    return before


def _run_inputs(function: Callable[[Any], Any], inputs: list[Any], order: BatchOrder, worker: Any) -> Outcome:
    results: list[Any] = []
    failures: list[tuple[int, bytes, str]] = []
    not_begun = iter(inputs)
    remaining = chain([next(not_begun)], not_begun)

    def give_back() -> None:
        """The rest need not wait for the input that is running."""
        if left := len(list(not_begun)):
            worker.log_event(order.sweep, (order.number, len(inputs) - left))

    timer, start = threading.Timer(order.seconds, give_back), time.perf_counter()
    if len(inputs) > 1:
        timer.start()
    while True:
        try:
            for item in remaining:
                results.append(function(item))
            break
        except BaseException as error:  # also sys.exit
            failures.append(_failure(len(results), error, order.classes))
            results.append(None)
    timer.cancel()
    try:
        pickled = _dumps(results, order.classes)
    except Exception:
        for place, result in enumerate(results):
            try:
                _dumps(result, order.classes)
            except Exception as error:
                failures.append(_failure(place, TypeError(f"its result cannot be pickled: {error}"), ()))
                results[place] = None
        pickled = _dumps(results, order.classes)
    return Outcome("done", pickled, pickle.dumps(failures), time.perf_counter() - start)


def _failure(place: int, error: BaseException, classes: Collection[str]) -> tuple[int, bytes, str]:
    users_frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, users_frames))
    try:
        return place, _dumps(error, classes), text
    except Exception:
        return place, b"", text


def _dumps(value: object, classes: Collection[str]) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, type) and class_name(part) in classes:
                return pkgutil.resolve_name, (class_name(part),)
            return super().reducer_override(part)

    (Pickler if classes else cloudpickle.Pickler)(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _use_modules(wanted: dict[str, str], checked: dict[str, str]) -> None:
    """Sees that this worker runs the code under which the results will be kept, and not what it imported earlier."""
    if not (new := {name: digest for name, digest in wanted.items() if checked.get(name) != digest}):
        return
    if stale := [name for name in new if name in sys.modules and (name in checked or _is_edited(sys.modules[name]))]:
        for name in stale:  # Python would miss a second edit within one second.
            with suppress(OSError, AttributeError, TypeError):
                os.unlink(sys.modules[name].__cached__)
        for name in wanted:  # The others may hold parts of those.
            sys.modules.pop(name, None)
    importlib.invalidate_caches()
    for name in sorted(new):
        try:
            spec: Any = importlib.util.find_spec(name)
            content = spec.loader.get_data(spec.origin)
        except (ImportError, AttributeError, ValueError):  # If it is needed, its import says so.
            continue
        if digest_of_file(content) != new[name]:
            raise ImportError(f"{spec.origin} is not what the client had when the sweep began")
    checked.update(new)


def _is_edited(module: Any) -> bool:
    """Whether its file has changed since this process began, or the one from which it was forked."""
    process = psutil.Process()
    began = process.create_time()
    with suppress(psutil.Error):
        if (parent := process.parent()) and parent.cmdline() == process.cmdline():
            began = parent.create_time()
    try:
        return os.stat(module.__file__).st_ctime > began - _CLOCK_SECONDS
    except (OSError, AttributeError, TypeError):
        return True
