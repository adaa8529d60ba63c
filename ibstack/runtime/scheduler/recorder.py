"""Keeps the run's history, from what the scheduler hears anyway."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from distributed.scheduler import WorkerState

from ibstack.core.backends.choice import backend_of
from ibstack.core.files import read_line, write_text
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NodeState
from ibstack.core.run.history import SAVE_SECONDS, TRANSPORTS, Death, History, Sample
from ibstack.core.run.reasons import OOM_KILLER
from ibstack.runtime.dask_internals.metering import METRIC, Meter, read_meter
from ibstack.runtime.messages import News, node_of
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.holdings import Hold, Holdings
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.worker_jobs import Outcome, WorkerJob

_MOST_SAMPLES, _MOST_DEATHS, _MOST_JOBS, _LONGEST_KEY = 1000, 500, 20_000, 200
_SATURATED = 0.85
# A job is judged within this time of losing its workers.
_JUDGING_SECONDS = 120


class _Departure(NamedTuple):
    time: float
    worker: str
    task: str | None

    @staticmethod
    def of(worker: WorkerState) -> "_Departure":
        # A task may kill its worker before a heartbeat has told of it. Then one that has seen other deaths is likeliest.
        task = min(
            worker.processing, key=lambda t: (t not in worker.executing, -t.suspicious, t.priority or ()), default=None
        )
        return _Departure(time.time(), str(worker.name), str(task.key)[:_LONGEST_KEY] if task else None)


class Recorder:
    def __init__(
        self, run: RunDirectory, scheduler: RunScheduler, fleet: Fleet, retirements: Retirements, started: float
    ):
        self._run, self._scheduler, self._fleet, self._retirements = run, scheduler, fleet, retirements
        self.history, self._holdings = History(time=time.time()), Holdings()
        grant = backend_of(run.record, run.path, "scheduler").granted(os.environ, run.record.spec.scheduler.cpus)
        self._own_hold, self.history.scheduler_memory = Hold(started, grant.cpus), grant.memory
        self._meters: dict[str, Meter] = {}
        """The last reading of each process."""
        self._departures: deque[_Departure] = deque()
        """Of late. Their causes come afterwards, from the agents and from Slurm."""
        self._client_holds: dict[str, Hold] = {}
        self._jobs: dict[str, None] = {}
        self._busy_seconds, self._saved_at, self._sample_seconds = _busy_seconds(), 0.0, 2.0
        scheduler.on_departure, scheduler.agents.on_news, fleet.on_loss = (
            self._note_departure,
            self._hear,
            self._note_loss,
        )

    def _read(self, process: str, meter: Meter) -> None:
        before, self._meters[process], history = self._meters.get(process, Meter()), meter, self.history
        history.core_seconds_used += meter.cpu_seconds - before.cpu_seconds
        history.bytes_spilled += meter.spilled - before.spilled
        for name in TRANSPORTS:
            history.bytes_moved[name] += getattr(meter, name) - getattr(before, name)

    def _read_worker(self, worker: WorkerState) -> None:
        if reading := worker.metrics.get(METRIC):
            self._read(worker.address, meter := Meter(*reading))
            self.history.peak_worker_memory = max(self.history.peak_worker_memory, meter.peak_memory)

    def _note_departure(self, worker: WorkerState, expected: bool) -> None:
        self._read_worker(worker)
        self._meters.pop(worker.address, None)
        if expected:
            return
        self._departures.append(left := _Departure.of(worker))
        while self._departures[0].time < left.time - _JUDGING_SECONDS:
            self._departures.popleft()

    def _hear(self, node: NodeState, news: News) -> None:
        self._read(node.node, Meter(news["cpu_seconds"]))
        for death in news["deaths"]:
            own = [
                (abs(left.time - death["time"]), left.task) for left in self._departures if left.worker == death["name"]
            ]
            _, task = min(own, key=lambda pair: pair[0], default=(0, None))
            self._add(Death(death["time"], node.host, death["cause"], task, death["name"], bool(death["memory"])))
            self.history.peak_worker_memory = max(self.history.peak_worker_memory, death["memory"])
            if death["memory"]:
                killer = OOM_KILLER if OOM_KILLER in death["cause"] else "its agent"
                self._fleet.note(f"A worker on {node.host} ran out of memory, and was ended by {killer}.")

    def _note_loss(self, job: WorkerJob, outcome: Outcome) -> None:
        latest = {left.worker: left for left in self._departures if node_of(left.worker) in job.nodes}
        latest |= {str(worker.name): _Departure.of(worker) for worker in self._scheduler.workers_on(job.nodes)}
        when = min((left.time for left in latest.values()), default=time.time())
        task = next((left.task for left in latest.values() if left.task), None)
        reports = self._scheduler.agents.reports
        hosts = ",".join(reports[node].host for node in job.nodes if node in reports) or (
            job.row.nodes if job.row else ""
        )
        self._add(Death(when, hosts, outcome.reason.rstrip("."), task, None, "out of memory" in outcome.reason))

    def _add(self, death: Death) -> None:
        self.history.death_count += 1
        self.history.deaths.append(death)
        del self.history.deaths[_MOST_DEATHS // 2 : -_MOST_DEATHS // 2]
        self._saved_at = 0

    def _holds(self, now: float) -> Iterator[tuple[str, Hold]]:
        record, reports = self._run.record, self._scheduler.agents.reports
        yield "scheduler", self._own_hold
        for job in chain(self._fleet.jobs, self._retirements.jobs):
            group, workers = record.group(job.array.group), job.array.workers_on(0) * len(job.nodes)
            nodes = [reports[node] for node in job.nodes if node in reports]
            self._jobs[job.array.job_id] = None
            if since := min((node.job_started for node in nodes), default=job.running_since):
                self.history.first_job_started = min(self.history.first_job_started or since, since)
                cores = sum(node.cpus for node in nodes) or workers * group.threads
                yield f"{job.array.number}.{job.task}", Hold(since, cores, workers * bool(group.gres))
        for row in self._fleet.client_rows:
            self._jobs[row.job_id] = None
            if row.state == "RUNNING":
                hold = Hold(now, record.spec.clients.cpus or self._own_hold.cores)
                yield row.slurm_id, self._client_holds.setdefault(row.slurm_id, hold)

    def observe(self, *, is_last: bool = False) -> None:
        history, now, workers = self.history, time.time(), self._scheduler.workers.values()
        if (elapsed := now - history.time) < 1 and not is_last:
            return
        history.time, history.most_workers = now, max(history.most_workers, len(workers))
        history.thread_seconds += elapsed * self._scheduler.total_nthreads
        history.busy_thread_seconds += elapsed * sum(min(len(w.processing), w.nthreads) for w in workers)
        before, self._busy_seconds = self._busy_seconds, _busy_seconds()
        history.saturated_seconds += elapsed * (
            self._busy_seconds - before > _SATURATED * elapsed and bool(self._fleet.ready_at)
        )
        self._holdings.update(history, dict(self._holds(now)), now)
        is_sample_due = not history.samples or now - history.samples[-1][0] >= self._sample_seconds or is_last
        is_save_due = now - self._saved_at >= min((now - self._own_hold.since) / 20, SAVE_SECONDS) or is_last
        if is_sample_due or is_save_due:
            for worker in workers:
                self._read_worker(worker)
            self._read("scheduler", own := Meter(*read_meter()))  # type: ignore[arg-type]
            history.peak_scheduler_memory = own.peak_memory
        if is_sample_due:
            memory = sum(worker.metrics.get("memory", 0) for worker in workers)
            self._sample(
                Sample(round(now, 1), len(workers), memory, round(history.core_seconds_used, 2), **history.bytes_moved)
            )
        if is_save_due:
            self._save()

    def _sample(self, sample: Sample) -> None:
        self.history.samples.append(list(sample))
        if len(self.history.samples) > _MOST_SAMPLES:
            del self.history.samples[1::2]
            self._sample_seconds *= 2

    def _save(self) -> None:
        history, times, self._saved_at = self.history, self._scheduler.task_times, time.time()
        history.jobs, history.task_count = list(self._jobs)[-_MOST_JOBS:], times.count
        history.task_kinds, history.slow_node = times.summary()
        with suppress(OSError):  # A full disk is noted when the state is written.
            write_text(self._run.history_file, json.dumps(encode(history), separators=(",", ":")))


def _busy_seconds() -> float:
    """Of this thread, which is the scheduler's loop: on a core, or waiting for one."""
    waiting = read_line(Path("/proc/thread-self/schedstat")).split()[1:2]
    return time.thread_time() + sum(map(int, waiting)) / 1e9
