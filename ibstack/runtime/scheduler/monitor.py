"""The scheduler's watch over its run: publishes the state, takes requests, and decides when the run is over."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from distributed.core import Status

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_json, write_json
from ibstack.core.run.directory import STATE_INTERVAL, Ending, RunDirectory
from ibstack.core.units import format_duration, plural
from ibstack.runtime.job_script import JobScript
from ibstack.runtime.scheduler.adapt import AdaptPolicy
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.server import RunScheduler

logger = logging.getLogger("ibstack.scheduler")
_SUBMIT_SECONDS = 300
_CLOSING_SECONDS = 10
_MISSING_SECONDS = 5
_STUCK = "Some workers that are to retire stay for now: no other worker can take over from them."


class RunMonitor:
    def __init__(self, run: RunDirectory, scheduler: RunScheduler, shell: JobScript, facts: dict[str, Any]):
        self.run, self.scheduler, self.shell, self.facts = run, scheduler, shell, facts
        self.spec = run.record.spec
        self.fleet = Fleet(run, scheduler, shell, facts["started"] + run.record.scheduler_time)
        self.adapter = AdaptPolicy(self.spec, run.record.groups[0].workers_per_node) if self.spec.adapt else None
        self.last_used = self.directory_seen = time.monotonic()
        self.visits = 0, 0
        self.published: dict[str, Any] = {}
        self.published_at = 0.0

    async def watch(self) -> None:
        """Returns when the run has ended."""
        managing = asyncio.create_task(self._manage())
        while not (ending := self.run.ending() or self._own_ending()):
            if managing.done():
                managing.result()
            self.shell.show_life()
            self._publish()
            await asyncio.sleep(1 if self.fleet.ready_at or not self.scheduler.hub.nodes else 0.1)
        managing.cancel()
        logger.info("The run has %s: %s", ending.state, ending.reason)

    async def _manage(self) -> None:
        """Apart from watch(), which must go on while a call to Slurm hangs."""
        while (arrays := self.run.first_arrays()) is None:
            if time.time() - max(self.run.record.created, self.facts["started"]) > _SUBMIT_SECONDS:
                self.fleet.end("failed", "`ibstack submit` did not finish queueing its jobs")
            await asyncio.sleep(0.2)
        self.fleet.adopt(arrays)
        while True:
            await self.fleet.tend()
            await self._take_requests()
            await self._adapt()
            await asyncio.sleep(0.5)

    async def _take_requests(self) -> None:
        for path in sorted(self.run.requests.glob("*.request")):
            reply = {}
            workers = read_json(path).get("workers")
            try:
                await self._scale_by_hand(workers)
            except IbstackError as error:
                reply = {"error": error.message, "hint": error.hint}
                self.fleet.note(f"Could not scale: {error.message}")
            self._publish()
            with suppress(OSError):
                path.unlink()
                write_json(path.with_suffix(".reply"), reply | {"time": time.time()})

    async def _scale_by_hand(self, workers: object) -> None:
        if not isinstance(workers, int) or workers < 0:
            raise IbstackError("a request for another size was damaged.", "ask again.")
        if self.adapter:
            self.adapter = None
            self.fleet.note("Scaling by hand has switched adapt off.")
        await self.fleet.scale(workers, exactly=True)

    async def _adapt(self) -> None:
        if self.adapter and self.adapter.is_due(time.monotonic()):
            size = self.fleet.size()
            target = self.adapter.target(self.scheduler.adaptive_target(), size, time.monotonic())
            # Growing would replace broken jobs without end.
            if target < size or (target > size and not self.fleet.has_given_up and not self.fleet.ending):
                try:
                    await self.fleet.scale(target, exactly=False)
                except IbstackError as error:
                    self.fleet.note(f"Could not adapt: {error.message}")
                    self.adapter.pause(time.monotonic())

    def _clients(self) -> int:
        connected = self.scheduler.client_comms.keys() & self.scheduler.clients.keys()
        return sum(not name.startswith("Client-worker-") for name in connected)

    def _was_visited(self) -> bool:
        """Since the last look, a client came, or somebody was waiting for the workers."""
        before, awaited = self.visits, 0
        with suppress(OSError):
            awaited = self.run.awaited_file.stat().st_mtime_ns
        self.visits = self.scheduler.hub.clients_seen, awaited
        return self.visits != before

    def _directory_is_gone(self, now: float) -> bool:
        """With it goes every way to reach or stop the run."""
        try:
            self.run.exits.stat()
        except FileNotFoundError:
            return now - self.directory_seen > _MISSING_SECONDS
        except OSError:
            pass
        self.directory_seen = now
        return False

    def _own_ending(self) -> Ending | None:
        fleet, now = self.fleet, time.monotonic()
        if self.scheduler.status in (Status.closing, Status.closed):
            fleet.end(
                "stopped",
                "a client shut it down" if self.scheduler.closing_reason == "client" else self.scheduler.closing_reason,
            )
        if time.time() > fleet.scheduler_deadline - _CLOSING_SECONDS:
            fleet.end(
                "stopped",
                "the scheduler's job reached its time limit",
                "set scheduler.time for a longer run.",
            )
        if self._directory_is_gone(now):
            fleet.end("failed", "its run directory was removed")
        awaited = not self.scheduler.workers and fleet.expected() > 0
        busy = self._clients() or any(worker.processing for worker in self.scheduler.workers.values())
        if self._client_jobs_remain() or self._was_visited() or awaited or busy:
            self.last_used = now
        elif self.spec.idle_timeout and now - self.last_used > self.spec.idle_timeout:
            fleet.end("stopped", f"it had no client for {format_duration(self.spec.idle_timeout)} (idle_timeout)")
        return fleet.ending

    def _client_jobs_remain(self) -> bool:
        """Ends a detached run once its clients have ended."""
        count = self.run.record.client_jobs
        if not count:
            return False
        exits = {index: read_json(self.run.exits / f"client.{index}.json") for index in range(count)}
        rows = self.fleet.client_rows
        if not all(exits.values()) and not (rows and all(row.ended or row.hopeless for row in rows)):
            return True
        failed = [index for index, record in exits.items() if record.get("status") != 0]
        if failed:
            status = exits[failed[0]].get("status")
            how = f"exited with status {status}" if status else "was ended by Slurm"
            self.fleet.end("failed", f"client {failed[0]} {how}", log=f"client-{failed[0]}.log")
        else:
            self.fleet.end("stopped", f"its {plural(count, 'client')} finished")
        return False

    def state(self) -> dict[str, Any]:
        hub, fleet = self.scheduler.hub, self.fleet
        fleet.check_ready()
        nodes = [node.report | {"workers": len(hub.workers[name])} for name, node in hub.nodes.items()]
        return self.facts | {
            "workers": len(self.scheduler.workers),
            "expected": fleet.expected(),
            "clients": self._clients(),
            "ready": bool(fleet.ready_at),
            "ready_at": fleet.ready_at,
            "ends_at": round(fleet.ends_at()),
            "notes": [*fleet.notes, *[_STUCK] * bool(fleet.retirements.stuck)],
            "nodes": nodes,
        }

    def _publish(self) -> None:
        state, now = self.state(), time.time()
        if state == self.published and now - self.published_at < min(STATE_INTERVAL, self.spec.scheduler.grace / 4):
            return
        try:
            write_json(self.run.state_file, state | {"time": now})
        except OSError as error:
            self.fleet.note(f"Could not write to the run directory: {error.strerror}.")
        else:
            self.published, self.published_at = state, now
