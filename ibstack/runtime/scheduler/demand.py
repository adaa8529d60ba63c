"""What the scheduler's tasks ask of each pool."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from weakref import WeakSet

from distributed.scheduler import TaskState

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import RunRecord
from ibstack.runtime.scheduler.server import RunScheduler

# This runs every second. Tasks beyond these ask for more workers than any pool may have.
_MOST_TASKS_READ = 10_000
_STIMULUS = "ibstack-no-workers"


class Demand:
    def __init__(self, record: RunRecord, scheduler: RunScheduler):
        self._record, self._scheduler = record, scheduler
        self._resources = {group.name: record.spec.resources_of(group.name, group.threads) for group in record.groups}
        self._failed: WeakSet[TaskState] = WeakSet()

    def _pools_for(self, needs: Mapping[str, float] | None) -> list[str]:
        """In the run's order of pools."""
        return [
            name
            for name, has in self._resources.items()
            if all(has.get(resource, 0) >= amount for resource, amount in (needs or {}).items())
        ]

    def _untaken(self) -> Iterator[TaskState]:
        """Those that are ready to run, and have no worker that could."""
        scheduler = self._scheduler
        if not scheduler.running:
            return chain(scheduler.unrunnable, scheduler.queued)
        return (task for task in scheduler.unrunnable if task.resource_restrictions)

    def waiting(self) -> set[frozenset[str]]:
        needs = {
            tuple((task.resource_restrictions or {}).items()) for task in islice(self._untaken(), _MOST_TASKS_READ)
        }
        return {frozenset(self._pools_for(dict(need))) for need in needs}

    def fail_waiting(self, pools: frozenset[str], reason: str) -> None:
        error = IbstackError(f"no worker is left to run this task: {reason.rstrip('.')}.", "scale the cluster again.")
        for task in [task for task in self._untaken() if set(self._pools_for(task.resource_restrictions)) == pools]:
            self._failed.add(task)
            # A client may lack ibstack, and so its errors.
            self._scheduler.fail_task(task, RuntimeError(str(error)), _STIMULUS)

    def retry_failed(self) -> None:
        """Workers are coming again, so what was persisted can be computed anew, as it would be in Dask."""
        if keys := [task.key for task in self._failed if task.state == "erred"]:
            self._scheduler.stimulus_retry(keys)
        self._failed.clear()

    def workers_wanted(self, pool: str, nodes: Mapping[str, list[str]], target_duration: float | None) -> int:
        """`nodes` are those of each pool. Tasks that need no resource make only the run's first pool grow."""
        scheduler, has = self._scheduler, self._resources[pool]
        workers, needed, has_plain_tasks = scheduler.workers_on(nodes.get(pool, ())), Counter[str](), False
        for worker in workers:
            needed.update(worker.used_resources)
        for task in islice(scheduler.unrunnable, _MOST_TASKS_READ):
            if not task.resource_restrictions:
                has_plain_tasks = True
            elif self._pools_for(task.resource_restrictions)[:1] == [pool]:
                needed.update(task.resource_restrictions)
        for_resources = max((math.ceil(needed[name] / has[name] - 1e-9) for name in has if has[name]), default=0)
        if pool != self._record.groups[0].name:
            return for_resources
        others = scheduler.workers_on(node for name, own in nodes.items() if name != pool for node in own)
        for_load = scheduler.adaptive_target(target_duration)
        has_plain_tasks |= bool(scheduler.queued) or any(worker.processing for worker in workers)
        has_plain_tasks |= any(
            not task.resource_restrictions for worker in others for task in islice(worker.processing, 100)
        )
        if not has_plain_tasks and (others or scheduler.unrunnable):  # Dask has counted other pools' work.
            for_load = min(for_load - len(others), len(workers))
        return max(for_resources, for_load)
