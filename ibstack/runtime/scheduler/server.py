"""Dask's scheduler, with node agents in the place of nannies."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Collection
from typing import Any

from distributed import Scheduler, versions
from distributed.core import Status

from ibstack.runtime.dask_internals.patches import add_worker_with_one_comparison
from ibstack.runtime.scheduler.agents import AgentConnections

_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def calm_garbage_collector() -> None:
    """Call once the scheduler has started. By Python's defaults it would scan all workers again every few hundred joins."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()


class RunScheduler(Scheduler):
    add_worker = add_worker_with_one_comparison()

    def __init__(self, **options: Any):
        self.hub = AgentConnections()
        self.closing_reason = ""
        self._first_versions: dict[str, Any] | None = None
        super().__init__(plugins=[self.hub], **options)

    def compare_versions(self, theirs: dict[str, Any]) -> dict[str, str]:
        """The run's workers share an image, so the first one's packages stand for them all."""
        if self._first_versions and theirs.get("packages") == self._first_versions.get("packages"):
            return {"warning": "", "error": ""}
        self._first_versions = self._first_versions or theirs
        known = {"first": self._first_versions}
        return dict(versions.error_message(versions.get_versions(), known, theirs, source_name="Worker"))

    async def close(self, timeout: float | None = None, reason: str = "client") -> None:
        self.closing_reason = self.closing_reason or reason
        await super().close(timeout, reason)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        if self.status == Status.closing:
            return "OK"  # Telling every other worker of each departure is quadratic, and now of no use.
        self.hub.note_departure(self.workers.get(address), expected=expected)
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
        names = {address: self.workers[address].name for address in chosen if self.hub.has_agent(self.workers[address])}
        others = [address for address in chosen if address not in names]
        outcome: dict[str, Any] = dict.fromkeys(names, "OK")
        await self.hub.restart_named(names.values())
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
        msg: dict[str, Any],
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
        replies = await self.hub.ask_agents([w for w in chosen if not w.nanny and self.hub.has_agent(w)], msg)
        with_nanny = [w.address for w in chosen if w.nanny]
        return replies | await super().broadcast(msg=msg, workers=with_nanny, nanny=True, **options)
