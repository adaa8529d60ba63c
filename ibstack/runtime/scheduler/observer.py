"""Looks at the scheduler, the agents and the run directory, for those that decide."""

import os
import re
import time
from contextlib import suppress

from ibstack.core.files import tail
from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Exit, Failure
from ibstack.core.run.reasons import LOGGED_CAUSES
from ibstack.runtime.scheduler.endings import Usage
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import LastWords, NodeView, Observation, WorkerJob


class Observer:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, retirements: Retirements):
        self._run, self._scheduler, self._agents, self._retirements = run, scheduler, scheduler.agents, retirements
        self._exits: dict[str, Exit] = {}
        self._visits = 0, 0

    def read_exits(self) -> None:
        with suppress(OSError):
            for name in {file.removesuffix(".json") for file in os.listdir(self._run.exits)} - self._exits.keys():
                if name[0] != "." and (record := read_record(self._run.exits / f"{name}.json", Exit)):
                    self._exits[name] = record

    def observe(self) -> Observation:
        nodes = {node: self._view(node) for node in self._agents.reports.keys() | self._exits.keys()}
        return Observation(time.time(), len(self._scheduler.workers), nodes, self._retirements.jobs, self._last_words)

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

    def _last_words(self, job: WorkerJob) -> LastWords:
        line = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT .*", tail(self._run.logs / job.log_name, 200))
        causes = (state for cause, state in LOGGED_CAUSES.items() if line and f"DUE TO {cause}" in line[0])
        failures = (read_record(self._run.nodes / f"{node}.json", Failure) for node in job.nodes)
        return LastWords(
            next(causes, "CANCELLED" if line else ""),
            next(filter(None, failures), None),
            self._run.has(self._run.logs / job.log_name),
        )

    def clients(self) -> int:
        connected = self._scheduler.client_comms.keys() & self._scheduler.clients.keys()
        return sum(not name.startswith("Client-worker-") for name in connected)

    def usage(self, fleet: Fleet) -> Usage:
        if self._run.record.client_jobs:
            self.read_exits()
        workers, before, awaited, has_directory = self._scheduler.workers, self._visits, 0, True
        with suppress(OSError):
            awaited = self._run.awaited_file.stat().st_mtime_ns
        try:
            self._run.exits.stat()
        except OSError as error:  # Any other error may pass.
            has_directory = not isinstance(error, FileNotFoundError)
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
        )
