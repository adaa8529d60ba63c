"""Dask's P2P scheduler plugin, which gives a shuffle to the nodes' stores where it can, and else leaves it Dask's."""

import asyncio
import pickle
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask._task_spec import Task
from distributed.shuffle._core import barrier_key
from distributed.shuffle._exceptions import P2PConsistencyError
from distributed.shuffle._merge import merge_unpack
from distributed.shuffle._rechunk import ArrayRechunkSpec, rechunk_unpack
from distributed.shuffle._scheduler_plugin import ShuffleSchedulerPlugin
from distributed.shuffle._shuffle import DataFrameShuffleSpec, shuffle_unpack

from ibstack.runtime.dask_internals.shuffle_run import FLUSH, FLUSHED, STORE_KEY, NodeShuffleSpec

# The arguments of Dask's output tasks begin with the ids of their shuffles, which are followed by the output.
_IDS_BEFORE_OUTPUT = ((rechunk_unpack, 1), (shuffle_unpack, 1), (merge_unpack, 2))


@dataclass
class _Barrier:
    waiting_for: set[str]
    passed: asyncio.Future[BaseException | None]

    def end(self, error: BaseException | None) -> None:
        if not self.passed.done():
            self.passed.set_result(error)


def _outputs_read_by(task: Any, shuffle_id: str) -> Iterator[Any]:
    """The outputs of that shuffle which a task reads. It also looks into tasks that Dask has fused."""
    if isinstance(task, Task):
        for function, ids in _IDS_BEFORE_OUTPUT:
            if task.func is function and shuffle_id in task.args[:ids]:
                yield task.args[ids]
                return
        for argument in task.args:
            for inner in argument.values() if type(argument) is dict else [argument]:
                yield from _outputs_read_by(inner, shuffle_id)


def _unknown_kind(spec: Any) -> str:
    if type(spec) is DataFrameShuffleSpec:
        kind, pandas = type(spec.meta), sys.modules.get("pandas")
        if not pandas or kind is not pandas.DataFrame:
            return f"it moves a {kind.__module__.partition('.')[0]}.{kind.__name__}"
    elif type(spec) is not ArrayRechunkSpec:
        return f"it is a {type(spec).__name__}"
    return "" if spec.disk else "distributed.p2p.storage.disk is off"


class NodeShuffles(ShuffleSchedulerPlugin):
    def __init__(self, scheduler: Any):
        """It takes the place of the scheduler's own plugin. Call it before the scheduler starts."""
        scheduler.plugins.pop("shuffle", None)
        super().__init__(scheduler)
        scheduler.extensions["shuffle"] = self
        scheduler.stream_handlers[FLUSHED] = self._on_flushed
        self.is_wanted = True
        self.started: Counter[str] = Counter()
        self.last_obstacle = ""
        """The reason for which a shuffle last fell back to Dask's own."""
        self.without_store: set[str] = set()
        self._barriers: dict[int, _Barrier] = {}

    def _create(self, shuffle_id: Any, key: Any, worker: str) -> Any:
        run = super()._create(shuffle_id, key, worker)
        workers, addresses = self.scheduler.workers, dict.fromkeys(run.worker_for.values())
        obstacle = _unknown_kind(run.spec)
        if self.without_store:
            obstacle = f"worker {workers[min(self.without_store)].name} cannot share its node's shuffle files"
        elif not addresses or not all(address in workers for address in addresses):
            obstacle = "it is restricted to workers that are not in the run"
        if self.is_wanted and not obstacle:
            inputs = len(self.scheduler.tasks[barrier_key(shuffle_id)].dependencies)
            nodes = {address: workers[address].extra[STORE_KEY] for address in addresses}
            object.__setattr__(run, "spec", NodeShuffleSpec(run.spec, inputs, nodes))  # The record is frozen.
        elif self.is_wanted:
            self.last_obstacle = obstacle
        self.started["node" if isinstance(run.spec, NodeShuffleSpec) else "dask"] += 1
        return run

    def add_worker(self, scheduler: Any, worker: str) -> None:
        """A worker with no store cannot take part in the node's shuffles, so those that are under way start again."""
        if STORE_KEY in scheduler.workers[worker].extra:
            return
        self.without_store.add(worker)
        stimulus = f"ibstack-stock-worker-{worker}"
        ours = [one for one in self.active_shuffles.values() if isinstance(one.run_spec.spec, NodeShuffleSpec)]
        for shuffle in ours:
            self._fail_on_workers(shuffle, f"Worker {worker} joined during {shuffle}")
            self._clean_on_scheduler(shuffle.id, stimulus)
        for shuffle in ours:
            self._restart_shuffle(shuffle.id, scheduler, stimulus_id=stimulus)

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **options: Any) -> None:
        self.without_store.discard(worker)
        super().remove_worker(scheduler, worker, stimulus_id=stimulus_id, **options)

    async def barrier(self, id: Any, run_id: int, consistent: bool) -> None:
        """Dask would open a connection to every worker. This uses the streams that they have."""
        shuffle = self.active_shuffles[id]
        if not consistent or shuffle.run_id != run_id or not isinstance(shuffle.run_spec.spec, NodeShuffleSpec):
            return await super().barrier(id, run_id, consistent)
        self._place_outputs(shuffle)
        barrier = self._barriers.get(run_id)
        if not barrier:
            passed = asyncio.get_running_loop().create_future()
            barrier = self._barriers[run_id] = _Barrier(set(shuffle.participating_workers), passed)
            message = {"op": FLUSH, "shuffle_id": id, "run_id": run_id}
            self.scheduler.send_all({}, {worker: [message] for worker in barrier.waiting_for})
        if error := await asyncio.shield(barrier.passed):
            raise error

    def _on_flushed(self, run_id: int, error: bytes | None, worker: str) -> None:
        if barrier := self._barriers.get(run_id):
            barrier.waiting_for.discard(worker)
            if error or not barrier.waiting_for:
                barrier.end(pickle.loads(error) if error else None)

    def _place_outputs(self, shuffle: Any) -> None:
        """Pins each output task to its worker. Dask would first send it to the barrier's worker, which turns it away."""
        worker_for = shuffle.run_spec.worker_for
        for task in self.scheduler.tasks[barrier_key(shuffle.id)].dependents:
            outputs = list(_outputs_read_by(task.run_spec, shuffle.id))
            if len(outputs) == 1 and isinstance(outputs[0], int | tuple) and outputs[0] in worker_for:
                self._set_restriction(task, worker_for[outputs[0]])

    def _clean_on_scheduler(self, id: Any, stimulus_id: str) -> None:
        shuffle = self.active_shuffles[id]
        if barrier := self._barriers.pop(shuffle.run_id, None):
            barrier.end(P2PConsistencyError(f"{shuffle} ended at its barrier"))
        super()._clean_on_scheduler(id, stimulus_id)
