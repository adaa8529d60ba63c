"""The scheduler's loops: they observe, let the fleet and the end rules decide, act, and publish the run's state."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from distributed.core import Status

from ibstack.core.backends.choice import backend_of
from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import open_files
from ibstack.core.records import read_record, write_record
from ibstack.core.run.directory import STATE_INTERVAL, RunDirectory
from ibstack.core.run.files import (
    AdaptRequest,
    Ending,
    Failure,
    JobState,
    PoolState,
    QueuedJobs,
    RunState,
    ScaleDone,
    ScaleRequest,
)
from ibstack.core.run.reasons import RETIREMENT_IS_STUCK
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.core.units import plural
from ibstack.runtime.job_script import JobScript
from ibstack.runtime.scheduler.actions import (
    Action,
    Cancel,
    FailWaitingTasks,
    PollSoon,
    RetireJob,
    RetireWorkers,
    Submit,
    WarnClients,
)
from ibstack.runtime.scheduler.adapt import AdaptPolicy
from ibstack.runtime.scheduler.demand import Demand
from ibstack.runtime.scheduler.endings import EndRules
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.growth import adopt_size
from ibstack.runtime.scheduler.long_tasks import LongTasks
from ibstack.runtime.scheduler.observer import Observer
from ibstack.runtime.scheduler.recorder import Recorder
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.slurm_calls import SlurmCalls
from ibstack.runtime.scheduler.stranded import StrandedTasks
from ibstack.runtime.startup.preflight import stop_at_failure

logger = logging.getLogger("ibstack.scheduler")
_SUBMIT_SECONDS = 300
# slurm/scheduler.sbatch knows this status.
_HANDING_OVER = 75
_ADAPT_IS_OFF = "Scaling by hand has switched adapt off."


class RunMonitor:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, script: JobScript, first_state: RunState):
        self.run, self.scheduler, self.script, self.spec = run, scheduler, script, run.record.spec
        backend = backend_of(run.record, run.path, "workers")
        self.fleet = Fleet(run.record, backend, read_record(run.site_file, Site), first_state.started)
        long_tasks = LongTasks(scheduler, lambda: self.fleet.outlook(time.time()), self.fleet.note)
        self.slurm, self.retirements = SlurmCalls(run, script), Retirements(scheduler, long_tasks)
        self.observer = Observer(run, scheduler, self.retirements)
        self.recorder = Recorder(run, scheduler, self.fleet, self.retirements, first_state.started)
        self.demand, self.stranded = Demand(run.record, scheduler), StrandedTasks()
        self.rules = EndRules(self.spec.idle_timeout, time.monotonic(), backend.out_of_time)
        self.policies = {
            name: AdaptPolicy(run.record.group(name), AdaptRequest(*pool.adapt, self.spec.adapt_wait))
            for name, pool in self.spec.all_pools().items()
            if pool.adapt
        }
        self.published, self.published_at = first_state, 0.0
        self._turn_to_publish = asyncio.Lock()
        self.logged_notes: set[str] = set()
        self.grown_to, self._refusal = 0, ""
        self._resizing: set[asyncio.Task[None]] = set()

    async def watch(self) -> None:
        """Returns when the run has ended. Files are touched only in threads, so tasks go on while their disk stalls."""
        managing, living = asyncio.create_task(self._manage()), asyncio.create_task(self._show_life())
        while not (ending := await self._ending()):
            if managing.done():
                managing.result()
            await self.publish()
            self.recorder.observe()
            await asyncio.sleep(1 if self.fleet.ready_at or not self.scheduler.agents.connected else 0.1)
        managing.cancel()
        await self.scheduler.agents.take_last_news()
        self.recorder.observe(is_last=True)
        await self.publish()
        ending = await asyncio.to_thread(self.run.end, ending)
        living.cancel()
        logger.info("The run has %s: %s", ending.state, ending.reason)

    async def _show_life(self) -> None:
        while True:
            self.script.show_life()
            await asyncio.sleep(1)

    async def _ending(self) -> Ending | None:
        recorded = await asyncio.to_thread(self.run.ending)
        return recorded or self.fleet.ending or self.rules.ending(await self.observer.usage(self.fleet))

    def _hand_over(self) -> NoReturn:
        """slurm/scheduler.sbatch then queues a new scheduler, with a whole time limit."""
        logger.info("The workers are still in the queue, so a new scheduler takes over.")
        self.run.scheduler_file.unlink(missing_ok=True)
        os._exit(_HANDING_OVER)

    async def _manage(self) -> None:
        """Apart from watch(), which must go on while a call to Slurm hangs."""
        while not (queued := await asyncio.to_thread(read_record, self.run.jobs_file, QueuedJobs)):
            if time.time() - max(self.run.record.created, self.published.started) > _SUBMIT_SECONDS:
                self.fleet.ending = Ending.because("not-submitted", "`ibstack submit` did not finish queueing its jobs")
            await asyncio.sleep(0.2)
        self.fleet.begin(queued.arrays)
        while True:
            rows = await self.slurm.poll()
            await self.observer.read_job_files()
            # A scheduler that closes sends the workers away, which is not why the run ends.
            if self.scheduler.status == Status.running:
                seen = self.observer.observe(is_idle=self.rules.is_idle)
                self.retirements.failed.clear()
                await self._act(self.fleet.decide(seen, rows))
                self.scheduler.spread_constrained_tasks()
                await self._act(self.stranded.decide(self.fleet, self.demand.waiting(), seen.now))
                if self.fleet.wants_new_scheduler(seen.now) and not (self.scheduler.tasks or self.observer.clients()):
                    if rows is not None:
                        self._hand_over()
                    self.slurm.poll_soon()
            await self._take_requests()
            await self._adapt()
            await asyncio.sleep(0.5)

    async def _act(self, actions: Iterable[Action]) -> None:
        """Raises if the run could not grow."""
        for action in actions:
            match action:
                case Submit():
                    await self._submit(action)
                case Cancel():
                    await self.slurm.cancel(action.job_ids)
                case RetireJob():
                    self.retirements.retire_job(action)
                case RetireWorkers():
                    self.retirements.retire_workers(action)
                case FailWaitingTasks():
                    self.demand.fail_waiting(action.pools, action.reason)
                case WarnClients():
                    self.fleet.note(action.text)
                    self.scheduler.warn_clients(action.text)
                case PollSoon():
                    self.slurm.poll_soon()

    async def _submit(self, submit: Submit) -> None:
        logger.info("Submitting jobs for %s, to %s", plural(submit.workers, "worker"), submit.purpose)
        try:
            self.fleet.submitted(submit, await self.slurm.submit(submit.group, submit.arrays, submit.bad_nodes))
        except IbstackError as error:
            if submit.purpose == "grow":
                raise
            self.fleet.not_submitted(submit, error, time.time())

    async def _take_requests(self) -> None:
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
            await self.publish()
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
        for warning in stop_at_failure(open_files(grown := self.spec.grown_to(total))):
            self.fleet.note(warning)
        return grown

    def _adopt(self, grown: Spec | None) -> None:
        if grown:  # Beside this loop, since a busy worker may be slow to answer.
            self.grown_to = grown.most_workers
            self._resizing.add(task := asyncio.create_task(adopt_size(self.run, self.scheduler, grown)))
            task.add_done_callback(self._resizing.discard)

    async def _adapt(self) -> None:
        for policy in [policy for policy in self.policies.values() if policy.is_due(time.monotonic())]:
            demand = self.demand.workers_wanted(policy.pool, self._nodes_by_pool(), policy.target_duration)
            try:
                actions = policy.decide(self.fleet, demand, time.monotonic())
                more = sum(action.workers for action in actions if isinstance(action, Submit))
                grown = self._grown_spec(self.fleet.expected() + more)
                await self._act(actions)
                self._adopt(grown)
            except IbstackError as error:
                self.fleet.not_grown(policy.pool, error)
                policy.pause(time.monotonic())

    def _nodes_by_pool(self) -> dict[str, list[str]]:
        nodes: dict[str, list[str]] = {group.name: [] for group in self.run.record.groups}
        for node in self.scheduler.agents.connected:
            nodes[self.scheduler.agents.reports[node].group].append(node)
        return nodes

    def _state(self) -> RunState:
        agents, fleet, seen = self.scheduler.agents, self.fleet, self.observer.observe()
        fleet.see(seen)
        stuck = [RETIREMENT_IS_STUCK] if self.retirements.stuck else []
        return replace(
            self.published,
            workers=seen.workers,
            expected=fleet.expected(),
            clients=self.observer.clients(),
            ready=bool(fleet.ready_at),
            ready_at=fleet.ready_at,
            ends_at=round(fleet.ends_at()),
            notes=(*fleet.notes, *self.scheduler.notes(), *self.observer.notes(), *stuck),
            pools=tuple(
                PoolState(pool, sum(seen.nodes[node].workers for node in nodes), fleet.size(pool))
                for pool, nodes in self._nodes_by_pool().items()
            ),
            jobs=tuple(
                JobState(node, job.slurm_id, job.array.group, job.array.workers_on(index))
                for job in fleet.jobs
                if not job.leaving
                for node, index in zip(job.nodes, job.array.nodes_of(job.task), strict=True)
            ),
            shuffle=self.scheduler.shuffle_in_force(),
            nodes=tuple(replace(agents.reports[node], workers=seen.nodes[node].workers) for node in agents.connected),
            grown_to=self.grown_to,
            retirement_is_stuck=bool(self.retirements.stuck),
        )

    async def publish(self) -> None:
        async with self._turn_to_publish:  # Or an older state could overwrite a newer one.
            await self._publish()

    async def _publish(self) -> None:
        for note in (note for note in self.fleet.notes if note not in self.logged_notes):
            logger.warning("%s", note)
        self.logged_notes = set(self.fleet.notes)
        state, now = self._state(), time.time()
        if state == self.published and now - self.published_at < min(STATE_INTERVAL, self.spec.scheduler.grace / 4):
            return
        try:
            await asyncio.to_thread(write_record, self.run.state_file, replace(state, time=now))
        except OSError as error:
            self.fleet.note(f"Could not write to the run directory: {error.strerror}.")
        else:
            self.published, self.published_at = state, now
