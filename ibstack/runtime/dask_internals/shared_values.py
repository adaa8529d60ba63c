"""Lets a worker hold values that it neither weighs, spills nor fetches from its peers."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

from distributed.core import error_message
from distributed.worker_state_machine import GatherDepSuccessEvent

logger = logging.getLogger("ibstack")


class ValueFreed(LookupError):
    """Its Future was dropped while workers were still fetching it, which is no fault."""


def quiet_if_freed(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The caller gets ValueFreed as it would any error, but Dask logs no traceback."""

    @wraps(handler)
    async def answer(*args: Any, **options: Any) -> Any:
        try:
            return await handler(*args, **options)
        except ValueFreed as error:
            return error_message(error, status="uncaught-error")

    return answer


class SharedValue:
    """What the worker stores. It weighs nothing, and spilling it writes only its key."""

    def __init__(self, key: str, value: object):
        self.key, self.value = key, value
        _alive[key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.key,)


_alive: WeakValueDictionary[str, SharedValue] = WeakValueDictionary()


def _find(key: str) -> SharedValue:
    return _alive[key]


class _Unwrapped(Mapping[Any, Any]):
    """The worker's data, as tasks and clients get it."""

    def __init__(self, stored: Any):
        self._stored = stored

    def __getitem__(self, key: Any) -> Any:
        value = self._stored[key]
        return value.value if isinstance(value, SharedValue) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._stored[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._stored[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[Any]:
        yield from self._stored

    def __len__(self) -> int:
        return len(self._stored)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)


def share_values(worker: Any, prefix: str, open_value: Callable[[str], Awaitable[SharedValue]]) -> None:
    """For keys with that prefix. It changes the class of a running worker, which may be Dask's, ibstack's or dask-cuda's."""
    stock: Any = type(worker)

    class Sharing(stock):
        @property
        def data(self) -> Any:
            return _Unwrapped(super().data)

        async def gather_dep(self, worker: str, to_gather: Collection[Any], total_nbytes: int, **options: Any) -> Any:
            shared: dict[Any, object] = {}
            for key in (key for key in to_gather if isinstance(key, str) and key.startswith(prefix)):
                try:
                    shared[key] = await open_value(key)
                except ValueFreed:
                    pass
                except Exception as error:
                    logger.warning("This worker takes a copy of its own of %s: %r", key, error)
            if not (others := {key for key in to_gather if key not in shared}):
                return GatherDepSuccessEvent(worker=worker, total_nbytes=total_nbytes, data=shared, **options)
            event = await super().gather_dep(worker, others, total_nbytes, **options)
            return replace(event, data=event.data | shared) if isinstance(event, GatherDepSuccessEvent) else event

    Sharing.__name__ = stock.__name__
    worker.__class__ = Sharing
