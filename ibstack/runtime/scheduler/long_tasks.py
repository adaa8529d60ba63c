"""Tasks that a job's time limit cuts off: they are tried again, held for a new job, or failed."""

import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from ibstack.core.units import format_duration
from ibstack.runtime.scheduler.retirement_rules import Interruption, JobTimeLeft, after_interruption
from ibstack.runtime.scheduler.server import RunScheduler

_NOBODY = "a worker of a new job"


class LongTasks(SchedulerPlugin):
    name = "ibstack-long-tasks"

    def __init__(self, scheduler: RunScheduler, outlook: Callable[[], JobTimeLeft], note: Callable[[str], None]):
        self._scheduler, self._outlook, self._note = scheduler, outlook, note
        self._cuts: WeakKeyDictionary[TaskState, int] = WeakKeyDictionary()
        self._held: WeakKeyDictionary[TaskState, None] = WeakKeyDictionary()
        self._placed: WeakKeyDictionary[TaskState, tuple[str, float]] = WeakKeyDictionary()
        """On which worker, and when."""
        self._names_seen: set[object] = set()
        scheduler.add_plugin(self)

    def cut_off(self, workers: Iterable[WorkerState]) -> None:
        """Just before they are removed."""
        now, outlook = time.time(), self._outlook()
        for worker in workers:
            for task in worker.processing.intersection(worker.executing):
                ran = worker.executing[task] + now - worker.last_seen
                address, since = self._placed.pop(task, ("", 0))
                self._cuts[task] = self._cuts.get(task, 0) + 1
                cut = Interruption(ran, self._cuts[task], now - ran - since if address == worker.address else None)
                self._settle(task, cut, outlook, is_pinned=bool(task.worker_restrictions and not address))

    def _settle(self, task: TaskState, cut: Interruption, outlook: JobTimeLeft, *, is_pinned: bool) -> None:
        verdict, ran = after_interruption(cut, outlook), format_duration(cut.ran)
        if verdict == "fail":
            limit = format_duration(outlook.time_limit)
            words = f"Task {task.key!r} does not fit a worker job of {limit}: the time limit cut it off after {ran}."
            self._note(words)
            self._scheduler.fail_task(task, RuntimeError(f"{words} Raise `time`, or split the task."), "ibstack-cut")
        elif verdict == "hold" and not (is_pinned or task.host_restrictions):
            self._note(f"Task {task.key!r} met its job's time limit after {ran}, and waits for a new job.")
            task.worker_restrictions, task.loose_restrictions, self._held[task] = {_NOBODY}, False, None

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Dask gives a new worker the tasks that wait for it before any from its queue."""
        state = scheduler.workers[worker]
        if state.name in self._names_seen:  # restarted, in an old job
            return
        self._names_seen.add(state.name)
        fitting = [
            task
            for task in self._held
            if task.state in ("no-worker", "waiting")
            and all(state.resources.get(name, 0) >= need for name, need in (task.resource_restrictions or {}).items())
        ]
        for task in fitting[: state.nthreads]:
            del self._held[task]
            task.worker_restrictions, task.loose_restrictions = {worker}, True
            self._placed[task] = worker, time.time()
