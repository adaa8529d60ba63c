"""Second names for workers, by which `submit(..., workers=2)` finds them."""

from distributed import Scheduler, SchedulerPlugin


class WorkerNumbers(SchedulerPlugin):
    """Numbers the workers from `first`, as dask-jobqueue's runner does. One that is restarted keeps its number."""

    name = "ibstack-worker-numbers"

    def __init__(self, first: int):
        self._first = first
        self._numbers: dict[object, int] = {}

    async def start(self, scheduler: Scheduler) -> None:
        for address in sorted(scheduler.workers, key=lambda address: str(scheduler.workers[address].name)):
            self.add_worker(scheduler, address)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        number = self._numbers.setdefault(scheduler.workers[worker].name, self._first + len(self._numbers))
        scheduler.aliases[number] = worker
