"""Counts the tasks that have failed or not finished, and keeps the first failures."""

from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskStateState

from ibstack.core.run.history import SWEEP_FAILURES, FailedTask
from ibstack.runtime.dask_internals.running_tasks import key_text
from ibstack.runtime.dask_internals.task_calls import describe_call

_MOST_KEPT, _LONGEST_TEXT = 20, 300
_UNFINISHED: tuple[TaskStateState, ...] = ("waiting", "queued", "no-worker", "processing")


class TaskFailures(SchedulerPlugin):
    name = "ibstack-task-failures"

    def __init__(self, scheduler: Scheduler):
        self._scheduler = scheduler
        self.count = self._blocked = 0
        self.first: list[FailedTask] = []
        scheduler.add_plugin(self)

    def transition(self, key: Any, start: str, finish: str, *arguments: Any, **details: Any) -> None:
        if finish != "erred" or not (task := self._scheduler.tasks.get(key)):
            return
        if task.exception_blame not in (task, None):  # It needs the result of one that failed.
            self._blocked += 1
            return
        self.count += 1
        if len(self.first) < _MOST_KEPT:
            self._keep(describe_call(task.run_spec) or key_text(key), task.exception_text or "it could not be run")

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == SWEEP_FAILURES:
            count, first = msg
            self.count += count
            for call, error in first[: _MOST_KEPT - len(self.first)]:
                self._keep(call, error)

    def _keep(self, call: str, error: str) -> None:
        error = error.partition(" `ibstack report")[0]  # This text is for that report.
        self.first.append(FailedTask(call[:_LONGEST_TEXT], error[:_LONGEST_TEXT]))

    def unfinished(self) -> int:
        groups = self._scheduler.task_groups.values()
        return self._blocked + sum(group.states[state] for group in groups for state in _UNFINISHED)
