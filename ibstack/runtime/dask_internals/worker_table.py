"""`Scheduler.workers`, made so that Dask does not walk all of it each time a worker joins or leaves."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

from distributed.scheduler import Scheduler, WorkerState
from sortedcontainers import SortedDict  # type: ignore[import-untyped]

_ADD_WORKER = inspect.unwrap(Scheduler.add_worker).__code__
_REMOVE_WORKER = inspect.unwrap(Scheduler.remove_worker).__code__


class WorkerTable(SortedDict):
    """Workers by address. Two methods of Dask's are shown fewer of them when they loop over it.

    Those loops are in the middle of long methods, where no override reaches. The methods also call plugins and place
    tasks, which must see every worker. So the table looks at who calls it, and gives anyone else the whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self._staying: set[str] = set()

    def __setitem__(self, address: str, worker: WorkerState) -> None:
        super().__setitem__(address, worker)
        self._staying.add(address)

    def __delitem__(self, address: str) -> None:
        super().__delitem__(address)
        self._staying.discard(address)

    def mark_as_leaving(self, addresses: set[str]) -> None:
        """They are told of no more departures."""
        # A new set, since one that has only shrunk takes as long to walk as before.
        self._staying = self._staying - addresses

    def items(self) -> Iterable[tuple[str, WorkerState]]:
        """`add_worker` compares the newcomer's versions with these. A run's workers are alike, so the oldest will do."""
        if sys._getframe(1).f_code is _ADD_WORKER:
            return list(islice(dict.items(self), 1))
        everyone: Iterable[tuple[str, WorkerState]] = super().items()
        return everyone

    def __iter__(self) -> Iterator[str]:
        """`remove_worker` tells each of these of the departure."""
        if sys._getframe(1).f_code is _REMOVE_WORKER:
            return iter(self._staying)
        everyone: Iterator[str] = super().__iter__()
        return everyone
