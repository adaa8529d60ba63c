"""`ibstack.sweep`: reads inputs as they are needed, and sees each through to a result or a failure."""

from __future__ import annotations

import asyncio
import math
import os
import pickle
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import funcname
from distributed import Client, KilledWorker, get_client

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.run.history import SWEEP_BATCH, SWEEP_INPUT
from ibstack.runtime.sweep.batch import BatchOrder, Outcome
from ibstack.runtime.sweep.dispatch import Dispatcher, Finished, Overran, Request, closed_client_explained
from ibstack.runtime.sweep.errors import Failure, SweepError, brief
from ibstack.runtime.sweep.keeper import Keeper
from ibstack.runtime.sweep.pacing import MOST_INPUTS, Pacing
from ibstack.runtime.sweep.packing import Packer
from ibstack.runtime.sweep.progress import Progress

# Two splits lead from the largest batch to one input.
_PARTS_OF_A_SUSPECT, _PARTS_OF_A_REST = math.isqrt(MOST_INPUTS), 16
_LOSSES_ALONE, _MOST_ERRORS, _MOST_BYSTANDING = 2, 2, 10
_READING_SECONDS, _MOST_READ_AHEAD = 0.1, 256
_FAILURES_TOLD = 20
_MISSING = object()


def sweep(
    function: Callable[[Any], Any],
    inputs: Iterable[Any],
    *,
    keep: str | os.PathLike[str] | None = None,
    client: Client | None = None,
) -> list[Any]:
    """`function(x)` for each of `inputs`, as a list in their order. Await it on an asynchronous client.

    Inputs are read as they are needed, and sent in batches. With `keep`, a folder, results are stored as they come, and the
    same call again computes only what is missing or has changed. If inputs raise or kill their worker, the others
    finish, and then a SweepError is raised. Any Dask client will do, and its workers need no ibstack.
    """
    if not callable(function):
        raise InputError(f"sweep takes a function first, and got {brief(function)}.", "call sweep(function, inputs).")
    if isinstance(inputs, str | bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise InputError(f"sweep needs many inputs, and got {brief(inputs)}.", "give a list, a range or a generator.")
    if keep is not None and not (isinstance(keep, str | os.PathLike) and os.fspath(keep)):
        raise InputError(f"keep takes the path of a folder, and got {brief(keep)}.", 'write keep="results".')
    if not isinstance(client, Client | None):
        raise InputError(f"client takes a Dask Client, and got {brief(client)}.", "write client=Client(cluster).")
    try:
        client = client or get_client()
    except ValueError:
        raise InputError("sweep needs a client.", "connect first, or pass one as `client`.") from None
    work = _Sweep(function, inputs, None if keep is None else Path(keep).expanduser().absolute(), client)
    return _in_a_thread(work) if client.asynchronous else work.run()  # type: ignore[return-value]


async def _in_a_thread(work: _Sweep) -> list[Any]:
    try:
        return await asyncio.to_thread(work.run)
    finally:
        work.is_abandoned.set()


class InputKilledWorker(KilledWorker):
    """Dask's own error would name a batch."""

    def __str__(self) -> str:
        return (
            f"its worker died {self.allowed_failures + 1} times while it ran, as happens for lack of memory or after a crash. "
            "`ibstack report`, or the workers' logs, say which."
        )


@dataclass(frozen=True)
class _Batch:
    positions: Sequence[int]
    inputs: list[Any]
    keys: list[bytes]
    """Empty if nothing is kept."""
    losses: int = 0
    """How often a worker was lost while it ran these inputs."""
    losses_alone: int = 0
    errors: int = 0
    """How often its task failed in any other way."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, part: slice) -> _Batch:
        return replace(self, positions=self.positions[part], inputs=self.inputs[part], keys=self.keys[part])

    def split(self, parts: int) -> Iterator[_Batch]:
        size = math.ceil(len(self) / parts)
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def runs_alone(self) -> bool:
        return self.losses > 0 and len(self) == 1

    def label(self, function: str) -> str:
        if len(self) == 1:
            return f"{SWEEP_INPUT}{function}({brief(self.inputs[0])})"
        return f"{SWEEP_BATCH}{function}(inputs {self.positions[0]} to {self.positions[-1]})"


class _Sweep:
    def __init__(self, function: Callable[[Any], Any], inputs: Iterable[Any], folder: Path | None, client: Client):
        self._function, self._folder, self._client = function, folder, client
        self._total: int | None = length_hint(inputs) or None
        self._unread: Iterator[Any] | None = iter(inputs)
        self._name = re.sub(r"\W", "", funcname(function)) or "sweep"
        self._packer, self._pacing, self._progress = Packer(), Pacing(), Progress(self._name)
        self._keeper: Keeper | None = None
        self._waiting: deque[_Batch] = deque()
        """Those that have been sent before."""
        self._under_way: dict[int, _Batch] = {}
        self._sizes: dict[int, int] = {}
        self._results: list[Any] = []
        self._failures: dict[int, Failure] = {}
        self._done = self._kept = self._bytes_under_way = 0
        self.is_abandoned = threading.Event()

    def run(self) -> list[Any]:
        pickled = self._packer.pack_function(self._function)
        with ExitStack() as stack:
            stack.enter_context(closed_client_explained(self._client))
            self._dask = dask_side = Dispatcher(self._client, self._name, pickled, self._packer.futures)
            stack.callback(dask_side.close)
            if self._folder:
                self._keeper = Keeper(
                    self._folder, self._function, self._packer, lambda f: dask_side.wait_for(f.result)
                )
                stack.callback(self._keeper.store.close)
            stack.callback(self._show_progress, is_last=True)
            while (self._unread or self._waiting or self._under_way) and not self.is_abandoned.is_set():
                self._send_more()
                for event in dask_side.events(wait=bool(self._under_way) and not self._can_send()):
                    self._take_rest(event) if isinstance(event, Overran) else self._take_outcome(event)
                self._show_progress()
        if not self._failures:
            return self._results
        failures = [self._failures[position] for position in sorted(self._failures)]
        first = [
            (f"{self._name}({brief(item)})", f"{type(e).__name__}: {e}"[:300]) for item, e in failures[:_FAILURES_TOLD]
        ]
        self._dask.tell_of_failures(len(failures), first)
        if self._keeper:
            hint = "the other results are kept, and the same call tries only these again. `failures` of this error has each."
        else:
            hint = "this error's `results` has the others, and `failures` each input with its exception."
        raise SweepError(failures, self._results, hint) from failures[0].exception

    def _show_progress(self, *, is_last: bool = False) -> None:
        self._progress.update(self._done, self._total, self._kept, len(self._failures), is_last=is_last)

    def _can_send(self) -> bool:
        return bool(self._waiting or self._unread) and self._pacing.has_room(
            len(self._under_way), self._bytes_under_way
        )

    def _send_more(self) -> None:
        self._pacing.threads = self._dask.threads
        self._pacing.inputs_left = None if self._total is None else self._total - self._done
        again: list[Request] = []
        new: list[Request] = []
        deadline, size = time.monotonic() + _READING_SECONDS, self._pacing.size()
        while self._can_send() and time.monotonic() < deadline:
            requests = again if self._waiting else new
            batch = self._waiting.popleft() if self._waiting else self._read(size, deadline)
            if len(batch) > size:
                self._waiting.appendleft(batch[size:])
                batch = batch[:size]
            if batch and (request := self._request_for(batch)):
                requests.append(request)
        self._dask.submit(again, is_urgent=True)
        self._dask.submit(new, is_urgent=False)

    def _read(self, size: int, deadline: float) -> _Batch:
        """The next inputs that have no result yet."""
        if not self._keeper:
            return _Batch(*self._next_inputs(size), [])
        store, found = self._keeper.store, 0
        missing = _Batch(positions := list[int](), [], [])
        while self._unread and len(missing) < size and time.monotonic() < deadline:
            span, inputs = self._next_inputs(max(size - len(missing), min(found // 4, _MOST_READ_AHEAD)))
            keys = self._keeper.keys_of(inputs)
            if not store.places and not missing:
                return _Batch(span, inputs, keys)
            for position, item, key in zip(span, inputs, keys, strict=True):
                if (result := self._keeper.find(key, _MISSING)) is _MISSING:
                    positions.append(position)
                    missing.inputs.append(item)
                    missing.keys.append(key)
                else:
                    self._results[position] = result
                    found += 1
        self._kept, self._done = self._kept + found, self._done + found
        return missing

    def _next_inputs(self, count: int) -> tuple[range, list[Any]]:
        start, first = time.perf_counter(), len(self._results)
        inputs = list(islice(self._unread or (), count))
        self._pacing.note_reading(count, time.perf_counter() - start)
        self._results += [None] * len(inputs)
        if len(inputs) < count:
            self._unread, self._total = None, len(self._results)
        elif self._total is not None and self._total < len(self._results):
            self._total = None
        return range(first, len(self._results)), inputs

    def _request_for(self, batch: _Batch) -> Request | None:
        try:
            pickled = self._packer.pack_inputs(batch.inputs)
        except InputError:
            raise
        except Exception as error:
            self._narrow_down(batch, TypeError(f"it cannot be pickled: {error}"))
            return None
        number, slot = self._dask.next_number()
        self._under_way[number], self._sizes[number] = batch, len(pickled)
        self._bytes_under_way += len(pickled)
        order = BatchOrder(
            sweep=self._dask.sweep,
            number=number,
            slot=slot,
            seconds=2 * self._pacing.seconds(),
            runs_alone=batch.runs_alone,
            modules=self._keeper.modules if self._keeper else {},
            classes=self._packer.class_names(),
            inputs=pickled,
        )
        return Request(batch.label(self._name), order)

    def _take_rest(self, event: Overran) -> None:
        if batch := self._under_way.get(event.number):
            self._under_way[event.number] = self._up_to(batch, event.begun)

    def _up_to(self, batch: _Batch, count: int) -> _Batch:
        """The rest is sent again, in parts: it may hold many more of the inputs that were slow."""
        if count >= len(batch):
            return batch
        self._waiting += batch[count:].split(min(_PARTS_OF_A_REST, self._pacing.threads))
        return batch[:count]

    def _take_outcome(self, event: Finished) -> None:
        batch, size, outcome = self._under_way.pop(event.number), self._sizes.pop(event.number), event.outcome
        self._bytes_under_way -= size
        if isinstance(outcome, BaseException):
            self._take_error(batch, outcome, has_begun=event.has_begun)
        elif outcome.kind == "unusable":
            raise IbstackError(
                f"a worker cannot load the function: {outcome.reason}.",
                "the workers need the client's modules. After an edit, call sweep again.",
            )
        elif outcome.kind == "lost":
            self._take_loss(batch)
        else:
            self._take_results(batch, outcome, size)

    def _take_error(self, batch: _Batch, error: BaseException, *, has_begun: bool) -> None:
        self._dask.raise_if_unusable(error)
        is_death = isinstance(error, KilledWorker)
        if is_death and has_begun:
            self._take_loss(batch)
        elif batch.errors < (
            _MOST_BYSTANDING if is_death else _MOST_ERRORS
        ):  # It may only have waited on those workers.
            self._waiting.append(replace(batch, errors=batch.errors + 1))
        elif is_death or has_begun:
            self._narrow_down(batch, error)
        else:  # as when the cluster can get no worker
            raise error

    def _take_loss(self, batch: _Batch) -> None:
        """Its worker may also have been pre-empted, or killed by another thread's input."""
        batch = replace(batch, losses=batch.losses + 1, losses_alone=batch.losses_alone + batch.runs_alone)
        allowed = dask.config.get("distributed.scheduler.allowed-failures")
        if batch.losses_alone >= _LOSSES_ALONE and batch.losses > allowed:
            error = InputKilledWorker(batch.label(self._name), None, batch.losses - 1)  # type: ignore[arg-type]
            self._narrow_down(batch, error)
        else:
            self._waiting.extendleft(batch.split(_PARTS_OF_A_SUSPECT))

    def _narrow_down(self, batch: _Batch, error: BaseException) -> None:
        """For an error that cannot be laid on one input until the batch has no other."""
        if len(batch) > 1:
            self._waiting.extendleft(batch.split(_PARTS_OF_A_SUSPECT))
        else:
            self._failures[batch.positions[0]] = Failure(batch.inputs[0], error)
            self._done += 1

    def _take_results(self, batch: _Batch, outcome: Outcome, size: int) -> None:
        try:
            results = self._packer.unpack(outcome.results)
        except Exception as error:
            self._narrow_down(batch, TypeError(f"its result cannot be unpickled: {error!r}"))
            return
        batch, failures = self._up_to(batch, len(results)), pickle.loads(outcome.failures)
        if self._keeper:
            self._keeper.keep(batch.keys, outcome.results, [place for place, _, _ in failures])
        if isinstance(batch.positions, range):
            self._results[batch.positions.start : batch.positions.stop] = results
        else:
            for position, result in zip(batch.positions, results, strict=True):
                self._results[position] = result
        for place, pickled, traceback in failures:
            exception = self._packer.unpack_exception(pickled, traceback)
            self._failures[batch.positions[place]] = Failure(batch.inputs[place], exception)
        self._done += len(batch)
        self._pacing.note_batch(len(batch), outcome.seconds, max(size, len(outcome.results)))
