"""Restarts workers through their nodes' agents."""

import asyncio
import importlib
import sys
import sysconfig
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from distributed.scheduler import KilledWorker, WorkerState

from ibstack.runtime.dask_internals.scheduler import ScalableScheduler
from ibstack.runtime.messages import Request, node_of
from ibstack.runtime.scheduler.agents import AgentConnections

RESTART_STIMULUS = "ibstack-restart"
NamesByNode = Mapping[str, list[str] | None]
"""None stands for all workers of a node."""
_HUNG = "Its worker sent no heartbeat within distributed.scheduler.worker-ttl: the task probably holds the GIL."


def names_by_node(workers: Iterable[WorkerState]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for worker in workers:
        names.setdefault(node_of(worker.name), []).append(str(worker.name))
    return names


async def restart_on_nodes(
    scheduler: ScalableScheduler,
    agents: AgentConnections,
    names: NamesByNode,
    timeout: float,
    *,
    wait: bool,
    refresh: bool,
) -> dict[str, str]:
    """Returns "OK" or "timed out" for the old address of each worker, as Dask's own restart does."""
    deadline = time.monotonic() + timeout

    def chosen() -> list[WorkerState]:
        workers = []
        for node, some in names.items():
            for worker in agents.workers_on([node]):
                if not worker.nanny and (some is None or worker.name in some):
                    workers.append(worker)
        return workers

    old, is_done = chosen(), False
    with suppress(asyncio.TimeoutError):
        if refresh:
            asking = agents.ask({node: Request(op="refresh", names=some) for node, some in names.items()})
            for answer in (await asyncio.wait_for(asking, timeout)).values():
                if answer["status"] != "OK":
                    raise RuntimeError(f"No worker was restarted: {answer['exception_text']}")
        await scheduler.remove_together(chosen(), f"{RESTART_STIMULUS}-{time.time()}", expected=True, close=False)
        asking = agents.ask({node: Request(op="restart", names=some, hung=False) for node, some in names.items()})
        await asyncio.wait_for(asyncio.shield(asking), deadline - time.monotonic())
        is_done = True

    def is_back(worker: WorkerState) -> bool:
        has_left = node_of(worker.name) not in agents.connected
        return is_done and (not wait or has_left or worker.name in scheduler.aliases)

    while not all(map(is_back, old)) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return {worker.address: "OK" if is_back(worker) else "timed out" for worker in old}


async def end_hung_workers(
    scheduler: ScalableScheduler, agents: AgentConnections, workers: Collection[WorkerState]
) -> None:
    """Their tasks are blamed, as for any death, so that one which hangs every worker comes to an end."""
    stimulus = f"ibstack-hung-{time.time()}"
    for worker in workers:
        for task in [task for task in worker.processing if task.suspicious >= scheduler.allowed_failures]:
            error = KilledWorker(task.key, worker.clean(), scheduler.allowed_failures)
            vars(error)["__notes__"] = [_HUNG]
            scheduler.fail_task(task, error, stimulus)
    await scheduler.remove_together(workers, stimulus, expected=False, close=False)
    requests = {node: Request(op="restart", names=names, hung=True) for node, names in names_by_node(workers).items()}
    with suppress(asyncio.TimeoutError):  # The whole node may be frozen.
        await asyncio.wait_for(agents.ask(requests), 5)


def forget_users_modules() -> None:
    """The scheduler unpickles graphs, and so has imported the user's code as it was. Installed packages stay."""
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        is_ours = name.partition(".")[0] in ("ibstack", "dask", "distributed", "__main__", "__mp_main__")
        if file.endswith(".py") and not file.startswith(installed) and "site-packages" not in file and not is_ours:
            del sys.modules[name]
    importlib.invalidate_caches()
