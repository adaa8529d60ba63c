"""Dask's scheduler, with node agents in the place of nannies."""

import asyncio
import gc
from collections.abc import Collection, Iterable
from typing import Any

from distributed.scheduler import WorkerState

from ibstack.runtime.dask_internals.scheduler import ScalableScheduler
from ibstack.runtime.scheduler.agents import AgentConnections

_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def calm_garbage_collector() -> None:
    """Call once the scheduler has started. By Python's defaults it would scan all workers again every few hundred joins."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()


class RunScheduler(ScalableScheduler):
    def __init__(self, **options: Any):
        self.agents = AgentConnections()
        super().__init__(plugins=[self.agents], **options)

    def workers_on(self, nodes: Iterable[str]) -> list[WorkerState]:
        return [
            self.workers[address] for node in nodes for address in self.agents.workers[node] if address in self.workers
        ]

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        self.agents.note_departure(self.workers.get(address), expected=expected)
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)

    async def restart_workers(
        self,
        workers: list[str] | None = None,
        *,
        timeout: float = 30,
        wait_for_workers: bool = True,
        on_error: Any = "raise",
        **options: Any,
    ) -> Any:
        chosen = [address for address in (self.workers if workers is None else workers) if address in self.workers]
        names = {
            address: self.workers[address].name for address in chosen if self.agents.has_agent(self.workers[address])
        }
        others = [address for address in chosen if address not in names]
        outcome: dict[str, Any] = dict.fromkeys(names, "OK")
        await self.agents.restart_named(names.values())
        for address in names:
            await self.remove_worker(address, stimulus_id=options["stimulus_id"], expected=True, close=False)
        if others:
            outcome |= await super().restart_workers(
                others, timeout=timeout, wait_for_workers=wait_for_workers, on_error=on_error, **options
            )
        deadline = self.loop.time() + timeout
        while wait_for_workers and (late := [a for a, name in names.items() if name not in self.aliases]):
            if self.loop.time() > deadline:
                if on_error == "raise":
                    raise TimeoutError(f"{len(late)} workers were not back after {timeout} s")
                return outcome | dict.fromkeys(late, "timed out")
            await asyncio.sleep(0.1)
        return outcome

    async def broadcast(
        self,
        *,
        msg: Any,
        workers: Collection[str] | None = None,
        hosts: Collection[str] | None = None,
        nanny: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        if not nanny:
            return await super().broadcast(msg=msg, workers=workers, hosts=hosts, **options)
        everyone = workers is None and hosts is None
        chosen = [
            w for w in self.workers.values() if everyone or w.address in (workers or ()) or w.host in (hosts or ())
        ]
        replies = await self.agents.ask_agents([w for w in chosen if not w.nanny and self.agents.has_agent(w)], msg)
        with_nanny = [w.address for w in chosen if w.nanny]
        return replies | await super().broadcast(msg=msg, workers=with_nanny, nanny=True, **options)
