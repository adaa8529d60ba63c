"""Scheduler.replicate for workers that come and go. Dask's own goes on for ever to fill one that has died,
or if the copying takes longer than Dask's memory manager does to drop the copies."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

_ROUNDS_WITHOUT_PROGRESS = 3


async def replicate(
    scheduler: Scheduler,
    keys: list[Key],
    n: int | None = None,
    workers: Iterable[str] | None = None,
    branching_factor: int = 2,
    delete: bool = True,
    stimulus_id: str | None = None,
) -> dict[str, Any] | None:
    if n == 0:
        raise ValueError("Can not use replicate to delete data")
    named = scheduler.workers_list(workers)
    chosen = {scheduler.workers[address] for address in named if address in scheduler.workers}
    tasks = [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    if delete and n:
        await _delete_beyond(n, scheduler, tasks, chosen & scheduler.running, stimulus_id or f"replicate-{time.time()}")
    failed_rounds = 0
    served: dict[Key, set[str]] = {task.key: set() for task in tasks}
    while copies := _next_copies(tasks, chosen & scheduler.running, served, n, branching_factor):
        running = set(scheduler.running)
        missed = await asyncio.gather(*(scheduler.gather_on_worker(*pair) for pair in copies.items()))
        for (address, wanted), lacking in zip(copies.items(), missed, strict=True):
            for key in wanted.keys() - lacking:
                served[key].add(address)
        if list(map(len, missed)) != list(map(len, copies.values())) or running != scheduler.running:
            failed_rounds = 0
        elif (failed_rounds := failed_rounds + 1) < _ROUNDS_WITHOUT_PROGRESS:
            await asyncio.sleep(1)  # for news of a death
        else:
            address, wanted = next(iter(copies.items()))
            raise RuntimeError(f"Worker {address} cannot get a copy of {next(iter(wanted))!r}; its log says why.")
    scheduler.log_event("all", {"action": "replicate", "key-count": len(keys), "branching-factor": branching_factor})
    lost = [task.key for task in tasks if not task.who_has]
    return {"status": "partial-fail", "keys": lost} if lost else None


def _next_copies(
    tasks: list[TaskState], takers: set[WorkerState], served: dict[Key, set[str]], n: int | None, branching: int
) -> dict[str, dict[Key, list[str]]]:
    """For each worker that is to fetch in this round: the keys, and the workers that hold each."""
    copies: defaultdict[str, dict[Key, list[str]]] = defaultdict(dict)
    for task in tasks:
        holders = task.who_has or set()
        waiting = [taker for taker in takers - holders if taker.address not in served[task.key]]
        lacking = min(n or len(takers), len(takers)) - (len(takers) - len(waiting))
        addresses = [holder.address for holder in holders]
        for taker in random.sample(waiting, max(min(lacking, branching * len(holders)), 0)):
            copies[taker.address][task.key] = addresses
    return copies


async def _delete_beyond(
    n: int, scheduler: Scheduler, tasks: list[TaskState], among: set[WorkerState], stimulus_id: str
) -> None:
    surplus = defaultdict(list)
    for task in tasks:
        holders = list(among.intersection(task.who_has or ()))
        for worker in random.sample(holders, max(len(holders) - n, 0)):
            surplus[worker.address].append(task.key)
    await asyncio.gather(*(scheduler.delete_worker_data(*pair, stimulus_id) for pair in surplus.items()))
