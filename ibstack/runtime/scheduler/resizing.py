"""Changes the size of a run's pools: as `scale` and `adapt` requests ask, and as the load does."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import open_files
from ibstack.core.records import read_record, write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import (
    AdaptRequest,
    Failure,
    ScaleDone,
    ScaleRequest,
)
from ibstack.core.settings.spec import Spec
from ibstack.runtime.scheduler.actions import (
    Action,
    Submit,
)
from ibstack.runtime.scheduler.adapt import AdaptPolicy
from ibstack.runtime.scheduler.demand import Demand
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.observer import Observer
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.settings_after_scale import adopt_size
from ibstack.runtime.startup.preflight import raise_on_failure

_ADAPT_IS_OFF = "Scaling by hand has switched adapt off."


class Resizer:
    def __init__(
        self,
        run: RunDirectory,
        scheduler: RunScheduler,
        fleet: Fleet,
        observer: Observer,
        demand: Demand,
        act: Callable[[Iterable[Action]], Awaitable[None]],
    ):
        self.run, self.scheduler, self.spec = run, scheduler, run.record.spec
        self.fleet, self.observer, self.demand, self._act = fleet, observer, demand, act
        self.policies = {
            name: AdaptPolicy(run.record.group(name), AdaptRequest(*pool.adapt, self.spec.adapt_wait))
            for name, pool in self.spec.all_pools().items()
            if pool.adapt
        }
        self.grown_to, self._refusal = 0, ""
        self._resizing: set[asyncio.Task[None]] = set()

    async def take_requests(self, publish: Callable[[], Awaitable[None]]) -> None:
        for path in await asyncio.to_thread(lambda: sorted(self.run.requests.glob("*.request"))):
            with suppress(ValueError):  # It was about an earlier request.
                self.fleet.notes.remove(self._refusal)
            reply: Failure | ScaleDone = ScaleDone(time.time())
            try:
                await self._resize(await asyncio.to_thread(read_record, path, ScaleRequest))
            except IbstackError as error:
                reply = Failure.of(error)
                self._refusal = f"Could not scale: {error.message}"
                self.fleet.note(self._refusal)
            await publish()  # Whoever gets the reply must find the new size in the state.
            with suppress(OSError):
                await asyncio.to_thread(path.unlink)
                await asyncio.to_thread(write_record, path.with_suffix(".reply"), reply)

    async def _resize(self, request: ScaleRequest | None) -> None:
        if not request or not isinstance(request.workers, int) or request.workers < 0:
            raise IbstackError("a request for another size was damaged.", "ask again.")
        pool = request.pool or self.fleet.first_pool
        self.fleet.start_afresh(pool)
        if request.adapt or request.workers:
            self.demand.retry_failed()
        if request.adapt:
            self._begin_adapting(pool, request.adapt)
            return
        if self.policies.pop(pool, None):
            self.fleet.adapting.discard(pool)
            self.fleet.note(_ADAPT_IS_OFF)
        self.fleet.see(self.observer.observe())
        grown = self._grown_spec(self.fleet.expected() - self.fleet.size(pool) + request.workers)
        actions = self.fleet.scale(
            request.workers, pool, exactly=True, nodes_per_job=request.nodes_per_job, leaving=request.leaving
        )
        for job in self.fleet.jobs if request.drops_data else ():
            job.is_abandoned = job.leaving
        await self._act(actions)
        self._adopt(grown)

    def _begin_adapting(self, pool: str, wish: AdaptRequest) -> None:
        self.policies[pool] = AdaptPolicy(self.run.record.group(pool), wish)
        self.fleet.adapting.add(pool)
        with suppress(ValueError):
            self.fleet.notes.remove(_ADAPT_IS_OFF)

    def _grown_spec(self, total: int) -> Spec | None:
        """None if the run has been that large. Raises if the scheduler could not hold that many."""
        if total <= max(self.grown_to, self.spec.most_workers):
            return None
        for warning in raise_on_failure(open_files(grown := self.spec.grown_to(total))):
            self.fleet.note(warning)
        return grown

    def _adopt(self, grown: Spec | None) -> None:
        if grown:  # Beside this loop, since a busy worker may be slow to answer.
            self.grown_to = grown.most_workers
            self._resizing.add(task := asyncio.create_task(adopt_size(self.run, self.scheduler, grown)))
            task.add_done_callback(self._resizing.discard)

    async def adapt(self) -> None:
        for policy in [policy for policy in self.policies.values() if policy.is_due(time.monotonic())]:
            demand = self.demand.workers_wanted(policy.pool, self.observer.nodes_by_pool(), policy.target_duration)
            try:
                actions = policy.decide(self.fleet, demand, time.monotonic())
                more = sum(action.workers for action in actions if isinstance(action, Submit))
                grown = self._grown_spec(self.fleet.expected() + more)
                await self._act(actions)
                self._adopt(grown)
            except IbstackError as error:
                self.fleet.not_grown(policy.pool, error)
                policy.pause(time.monotonic())
