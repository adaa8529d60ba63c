"""Looks at the scheduler, the agents and the run directory, for those that decide."""

import asyncio
import os
import re
import time
from contextlib import suppress

from distributed.core import Status

from ibstack.core.files import tail
from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Exit, Failure
from ibstack.core.run.reasons import LOGGED_CAUSES, PRINTED_MARK
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.stop_conditions import Usage
from ibstack.runtime.scheduler.worker_jobs import FinalMessages, NodeView, Observation, WorkerJob

_SLURMS_LAST_LINE = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT ")
_PAUSED_SECONDS = 10
_MOST_NAMES = 5


class Observer:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, retirements: Retirements):
        self._run, self._scheduler, self._agents, self._retirements = run, scheduler, scheduler.agents, retirements
        self._exits: dict[str, Exit] = {}
        self._visits = 0, 0
        self._asked_about: set[WorkerJob] = set()
        self._words: dict[WorkerJob, FinalMessages] = {}
        self._paused_since: dict[str, float] = {}

    async def read_job_files(self) -> None:
        """In a thread, as all that touches the run's directory: its file system may stall for minutes."""
        jobs, self._asked_about = self._asked_about, set()
        self._exits |= await asyncio.to_thread(self._new_exits)
        self._words = await asyncio.to_thread(lambda: {job: self._read_final_messages(job) for job in jobs})

    def _new_exits(self) -> dict[str, Exit]:
        exits = {}
        with suppress(OSError):
            for name in {file.removesuffix(".json") for file in os.listdir(self._run.exits)} - self._exits.keys():
                if name[0] != "." and (record := read_record(self._run.exits / f"{name}.json", Exit)):
                    exits[name] = record
        return exits

    def observe(self, *, is_idle: bool = False) -> Observation:
        nodes = {node: self._view(node) for node in self._agents.reports.keys() | self._exits.keys()}
        workers, retirements = len(self._scheduler.workers), self._retirements
        return Observation(
            time.time(), workers, nodes, retirements.jobs, self._final_messages, is_idle, tuple(retirements.failed)
        )

    def _view(self, node: str) -> NodeView:
        agents, workers = self._agents, self._scheduler.workers_on([node])
        return NodeView(
            job_started=agents.reports[node].job_started if node in agents.reports else 0,
            connected=node in agents.connected,
            workers=len(workers),
            retired=len(agents.retired[node]),
            tasks=sum(len(worker.processing) for worker in workers),
            nbytes=sum(worker.nbytes for worker in workers),
            exit=self._exits.get(node),
        )

    def _final_messages(self, job: WorkerJob) -> FinalMessages | None:
        self._asked_about.add(job)
        return self._words.get(job)

    def _read_final_messages(self, job: WorkerJob) -> FinalMessages:
        lines = (line for line in tail(self._run.logs / job.log_name, 200).split("\n") if PRINTED_MARK not in line)
        line = next(filter(_SLURMS_LAST_LINE.search, lines), "")
        causes = (state for cause, state in LOGGED_CAUSES.items() if f"DUE TO {cause}" in line)
        failures = (read_record(self._run.nodes / f"{node}.json", Failure) for node in job.nodes)
        return FinalMessages(
            next(causes, "CANCELLED" if line else ""),
            next(filter(None, failures), None),
            self._run.has(self._run.logs / job.log_name),
        )

    def nodes_by_pool(self) -> dict[str, list[str]]:
        nodes: dict[str, list[str]] = {group.name: [] for group in self._run.record.groups}
        for node in self._agents.connected:
            nodes[self._agents.reports[node].group].append(node)
        return nodes

    def clients(self) -> int:
        connected = self._scheduler.client_comms.keys() & self._scheduler.clients.keys()
        return sum(not name.startswith("Client-worker-") for name in connected)

    def notes(self) -> list[str]:
        """Of workers that have stayed paused."""
        now, workers = time.monotonic(), self._scheduler.workers.values()
        paused = (str(worker.name) for worker in workers if worker.status == Status.paused)
        self._paused_since = {name: self._paused_since.get(name, now) for name in paused}
        if not (names := sorted(name for name, since in self._paused_since.items() if now - since > _PAUSED_SECONDS)):
            return []
        listed = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
        return [f"Paused for lack of memory, and taking no tasks: worker {listed}. Raise memory_per_worker."]

    def _look_at_directory(self) -> tuple[int, bool]:
        """When somebody last waited for the run, and whether its directory is still there."""
        awaited, has_directory = 0, True
        with suppress(OSError):
            awaited = self._run.awaited_file.stat().st_mtime_ns
        try:
            self._run.exits.stat()
        except OSError as error:  # Any other error may pass.
            has_directory = not isinstance(error, FileNotFoundError)
        return awaited, has_directory

    async def usage(self, fleet: Fleet) -> Usage:
        if self._run.record.client_jobs:
            self._exits |= await asyncio.to_thread(self._new_exits)
        awaited, has_directory = await asyncio.to_thread(self._look_at_directory)
        workers, before = self._scheduler.workers, self._visits
        # Since the last look a client may have come, or somebody may have waited for the workers.
        self._visits = self._agents.clients_seen, awaited
        busy = self.clients() or any(worker.processing for worker in workers.values())
        return Usage(
            clock=time.monotonic(),
            time_left=fleet.scheduler_deadline - time.time(),
            is_in_use=bool(busy or self._visits != before or (not workers and fleet.expected())),
            has_directory=has_directory,
            closing_reason=self._scheduler.closing_reason,
            client_exits=[self._exits.get(f"client.{index}") for index in range(self._run.record.client_jobs)],
            client_rows=fleet.client_rows,
            has_published_data=self._scheduler.has_published_data(),
        )
