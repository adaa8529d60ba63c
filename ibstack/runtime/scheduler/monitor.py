"""The scheduler's loops: they observe, let the fleet and the end rules decide, act, and publish the run's state."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NoReturn

from distributed.core import Status

from ibstack.core.backends.selection import backend_of
from ibstack.core.errors import IbstackError
from ibstack.core.records import read_record, write_record
from ibstack.core.run.directory import STATE_INTERVAL, RunDirectory
from ibstack.core.run.files import (
    Ending,
    JobState,
    PoolState,
    QueuedJobs,
    RunState,
)
from ibstack.core.run.reasons import RETIREMENT_IS_STUCK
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
from ibstack.runtime.scheduler.demand import Demand
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.long_tasks import LongTasks
from ibstack.runtime.scheduler.observer import Observer
from ibstack.runtime.scheduler.recorder import Recorder
from ibstack.runtime.scheduler.resizing import Resizer
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.slurm_calls import SlurmCalls
from ibstack.runtime.scheduler.stop_conditions import StopConditions
from ibstack.runtime.scheduler.stranded import StrandedTasks

logger = logging.getLogger("ibstack.scheduler")
_SUBMIT_SECONDS = 300
# slurm/scheduler.sbatch knows this status.
_HANDING_OVER = 75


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
        self.rules = StopConditions(self.spec.idle_timeout, time.monotonic(), backend.out_of_time)
        self.resizer = Resizer(run, scheduler, self.fleet, self.observer, self.demand, self._act)
        self.published, self.published_at = first_state, 0.0
        self._turn_to_publish = asyncio.Lock()
        self.logged_notes: set[str] = set()

    async def watch(self) -> None:
        """Returns when the run has ended. Files are touched only in threads, so tasks go on while their disk stalls."""
        managing, living = asyncio.create_task(self._manage()), asyncio.create_task(self._send_heartbeats())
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

    async def _send_heartbeats(self) -> None:
        while True:
            self.script.send_heartbeat()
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
            await self.resizer.take_requests(self.publish)
            await self.resizer.adapt()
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

    def _state(self) -> RunState:
        agents, fleet, seen = self.scheduler.agents, self.fleet, self.observer.observe()
        fleet.see(seen)
        stuck = [RETIREMENT_IS_STUCK] if self.retirements.stuck else []
        return replace(
            self.published,
            workers=seen.workers,
            leaving=sum(max(job.connected_workers - (0 if job.leaving else job.workers), 0) for job in fleet.jobs),
            expected=fleet.expected(),
            clients=self.observer.clients(),
            ready=bool(fleet.ready_at),
            ready_at=fleet.ready_at,
            ends_at=round(fleet.ends_at()),
            notes=(*fleet.notes, *self.scheduler.notes(), *self.observer.notes(), *stuck),
            pools=tuple(
                PoolState(pool, sum(seen.nodes[node].workers for node in nodes), fleet.size(pool))
                for pool, nodes in self.observer.nodes_by_pool().items()
            ),
            jobs=tuple(
                JobState(node, job.slurm_id, job.array.group, job.array.workers_on(index))
                for job in fleet.jobs
                if not job.leaving
                for node, index in zip(job.nodes, job.array.nodes_of(job.task), strict=True)
            ),
            shuffle=self.scheduler.shuffle_in_force(),
            nodes=tuple(replace(agents.reports[node], workers=seen.nodes[node].workers) for node in agents.connected),
            grown_to=self.resizer.grown_to,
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
