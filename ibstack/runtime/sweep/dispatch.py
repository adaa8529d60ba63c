"""A sweep's dealings with Dask: it submits batches as tasks, and hands their outcomes to the sweep's own thread."""

import asyncio
import concurrent.futures
import itertools
import pickle
import queue
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future

from ibstack.core.errors import IbstackError
from ibstack.core.run.history import SWEEP_FAILURES
from ibstack.runtime.sweep import batch
from ibstack.runtime.sweep.batch import BatchOrder, Outcome

# A larger function is sent once, as a task's result, and not with every batch.
_SMALL_FUNCTION = 32 * 1024
_LOOK_SECONDS = 0.25
_CANCELLED = (concurrent.futures.CancelledError, asyncio.CancelledError)


class Finished(NamedTuple):
    number: int
    outcome: Outcome | BaseException
    """The exception is that of the task itself, and not of an input."""
    has_begun: bool


class Overran(NamedTuple):
    """A batch has used up its time, and will run only the inputs that it has begun."""

    number: int
    begun: int


class Request(NamedTuple):
    label: str
    """The task's first argument, by which a person can tell what it was given."""
    order: BatchOrder


@cache
def _by_value(part: object) -> bytes:
    cloudpickle.register_pickle_by_value(batch)
    return cloudpickle.dumps(part)  # type: ignore[no-any-return]


class Dispatcher:
    def __init__(self, client: Client, name: str, function: bytes, futures: Sequence[Future[Any]]):
        # Defined here, it travels by value too. The scheduler unpickles nothing else.
        def call(label: str, code: bytes, *arguments: Any) -> Any:
            return pickle.loads(code)(*arguments)

        call.__name__ = name  # for the run's report
        self._client, self._call, self._futures = client, call, futures
        self.sweep = f"{name}-{uuid.uuid4().hex}"
        self.threads = 1
        self._events: queue.SimpleQueue[Finished | Overran] = queue.SimpleQueue()
        self._waits: dict[int, concurrent.futures.Future[None]] = {}
        self._free_slots: list[str] = []
        self._slots: dict[int, str] = {}
        self._numbers = itertools.count()
        self._function: Any = function
        if len(function) > _SMALL_FUNCTION:
            key = f"function-{uuid.uuid4().hex}"
            self._function = client.submit(call, name, _by_value(batch.Function), function, key=key)
        self.wait_for(self._count_threads)
        self._counting = self._begin(self._follow_threads)
        client.subscribe_topic(self.sweep, lambda event: self._events.put(Overran(*event[1])))

    def _begin(self, work: Callable[[], Awaitable[Any]]) -> concurrent.futures.Future[Any]:
        async def on_loop() -> Any:
            return await work()

        _require_open(self._client)
        return asyncio.run_coroutine_threadsafe(on_loop(), self._client.loop.asyncio_loop)  # type: ignore[union-attr]

    def wait_for(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """On the client's loop, where its calls are awaited whether it is asynchronous or not."""
        waiting = self._begin(work)
        while not concurrent.futures.wait([waiting], _LOOK_SECONDS).done:
            _require_open(self._client)
        return waiting.result()

    async def _count_threads(self) -> None:
        self.threads = max(sum((await self._client.nthreads()).values()), 1)

    async def _follow_threads(self) -> None:
        while self._client.status == "running":
            await asyncio.sleep(1 + self.threads / 200)
            with suppress(OSError):
                await self._count_threads()

    def next_number(self) -> tuple[int, str]:
        """With a slot. Those are used again, so that the scheduler's metadata does not grow."""
        number = next(self._numbers)
        self._slots[number] = self._free_slots.pop() if self._free_slots else str(len(self._slots))
        return number, self._slots[number]

    def submit(self, requests: Sequence[Request], *, is_urgent: bool) -> None:
        if not requests:
            return
        shared = ([argument] * len(requests) for argument in (self._function, *self._futures))
        futures = self._client.map(
            self._call,
            [request.label for request in requests],
            [_by_value(batch.run_batch)] * len(requests),
            [pickle.dumps(tuple(request.order)) for request in requests],
            *shared,
            key=[(self.sweep, request.order.number) for request in requests],
            priority=int(is_urgent),
            fifo_timeout="0ms",
        )
        for request, future in zip(requests, futures, strict=True):
            number = request.order.number
            self._waits[number] = self._begin(lambda n=number, f=future: self._collect(n, f))  # type: ignore[misc]

    async def _collect(self, number: int, future: Future[Any]) -> None:
        outcome: Outcome | BaseException
        has_begun = True
        try:
            outcome = Outcome(*await future)
        except (Exception, asyncio.CancelledError) as error:
            outcome = error.with_traceback(None)
        finally:
            future.release()
        if isinstance(outcome, BaseException) and not isinstance(outcome, _CANCELLED):
            with suppress(Exception):  # The next call finds the scheduler gone.
                has_begun = await self._client.get_metadata([self.sweep, self._slots[number]], None) == number
        self._events.put(Finished(number, outcome, has_begun))

    def events(self, *, wait: bool) -> Iterator[Finished | Overran]:
        """Those that have come. With `wait`, after a moment if there is none."""
        with suppress(queue.Empty):
            for place in range(max(self._events.qsize(), 1)):
                event = self._events.get(block=wait and not place, timeout=_LOOK_SECONDS)
                if isinstance(event, Finished):
                    del self._waits[event.number]
                    self._free_slots.append(self._slots.pop(event.number))
                yield event
            return
        _require_open(self._client)

    def raise_if_unusable(self, error: BaseException) -> None:
        """For the errors of a task that every other batch would meet too."""
        if isinstance(error, _CANCELLED):
            raise lost_scheduler("its tasks were cancelled", str(error)) from None
        if any(future.status == "error" for future in self._futures):
            raise error

    def tell_of_failures(self, count: int, first: list[tuple[str, str]]) -> None:
        """For the run's report: Dask has seen no task fail."""
        with suppress(IbstackError, OSError):
            self.wait_for(lambda: self._client.log_event(SWEEP_FAILURES, (count, first)))

    def close(self) -> None:
        for waiting in (self._counting, *self._waits.values()):
            waiting.cancel()
        self._function = None
        with suppress(Exception):  # The scheduler may be gone.
            self._client.unsubscribe_topic(self.sweep)
            self._begin(lambda: self._client.set_metadata([self.sweep], {}))  # A batch may still be about to begin.


def _require_open(client: Client) -> None:
    if client.status not in ("running", "connecting"):
        raise lost_scheduler("its client is closed")


@contextmanager
def closed_client_explained(client: Client) -> Iterator[None]:
    """A client may close in the middle of any call, and each of Dask's then fails in a way of its own."""
    try:
        yield
    except IbstackError:
        raise
    except (Exception, *_CANCELLED):
        _require_open(client)
        raise


def lost_scheduler(what: str, details: str = "") -> IbstackError:
    return IbstackError(
        f"the sweep cannot go on: {what}.",
        "with `keep`, the same call on a new cluster computes only what is missing.",
        excerpt=details,
    )
