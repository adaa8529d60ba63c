"""Keeps the run's history, from what the scheduler hears anyway."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from distributed.scheduler import WorkerState

from ibstack.core.backends.selection import backend_of
from ibstack.core.files import read_line, write_text
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NodeState
from ibstack.core.run.history import SAVE_SECONDS, SPARE_SECONDS, TRANSPORTS, History, PoolHistory, Sample
from ibstack.core.run.reasons import OOM_KILLER
from ibstack.runtime.dask_internals.metering import METRIC, Meter, read_meter
from ibstack.runtime.messages import NodeUpdate, node_of
from ibstack.runtime.scheduler.core_hours import CoreHours, HeldResources
from ibstack.runtime.scheduler.deaths import Deaths
from ibstack.runtime.scheduler.fleet import Fleet
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.server import RunScheduler
from ibstack.runtime.scheduler.task_failures import TaskFailures
from ibstack.runtime.scheduler.worker_jobs import Outcome, WorkerJob

_MOST_SAMPLES, _MOST_JOBS = 1000, 20_000
_SATURATED = 0.85


class Recorder:
    def __init__(
        self, run: RunDirectory, scheduler: RunScheduler, fleet: Fleet, retirements: Retirements, started: float
    ):
        self._run, self._scheduler, self._fleet, self._retirements = run, scheduler, fleet, retirements
        self.history = History(time=time.time(), pools={group.name: PoolHistory() for group in run.record.groups})
        self._holdings, self._pool_holdings = CoreHours(), {name: CoreHours() for name in self.history.pools}
        self._deaths, self._failures = Deaths(scheduler, run.name), TaskFailures(scheduler)
        grant = backend_of(run.record, run.path, "scheduler").granted(os.environ, run.record.spec.scheduler.cpus)
        self._own_hold, self.history.scheduler_memory = HeldResources(started, grant.cpus), grant.memory
        self._meters: dict[str, Meter] = {}
        """The last reading of each process."""
        self._client_holds: dict[str, HeldResources] = {}
        self._jobs: dict[str, None] = {}
        self._needed_at: dict[str, float] = {}
        """When each worker job last had a task or data."""
        self._most_on_a_node, self._tasks_finished = 0.0, 0
        self._writer = ThreadPoolExecutor(1)  # Tasks must go on while the disk stalls.
        self._writing: Future[None] | None = None
        self._busy_seconds, self._saved_at, self._sample_seconds = _busy_seconds(), 0.0, 2.0
        scheduler.on_departure, scheduler.agents.on_news = self._note_departure, self._hear
        fleet.on_loss = self._note_loss

    def _pool_of(self, worker: WorkerState) -> PoolHistory:
        """A worker that the user has started by hand is in none."""
        node = self._scheduler.agents.reports.get(node_of(worker.name))
        return self.history.pools[node.group] if node else PoolHistory()

    def _read(self, process: str, meter: Meter, pool: PoolHistory | None = None) -> None:
        before, self._meters[process], history = self._meters.get(process, Meter()), meter, self.history
        for total in (history, pool) if pool else (history,):
            total.core_seconds_used += meter.cpu_seconds - before.cpu_seconds
            total.bytes_spilled += meter.spilled - before.spilled
        for name in TRANSPORTS:
            history.bytes_moved[name] += getattr(meter, name) - getattr(before, name)

    def _read_worker(self, worker: WorkerState) -> None:
        if reading := worker.metrics.get(METRIC):
            meter, pool = Meter(*reading), self._pool_of(worker)
            # A peak between two heartbeats shows only in the kernel's record of it.
            is_new_peak = meter.peak_memory > self._meters.get(worker.address, meter).peak_memory
            size = meter.peak_memory if is_new_peak else worker.metrics.get("memory", 0)
            self._read(worker.address, meter, pool)
            self._note_memory(pool, meter.peak_memory, size / worker.memory_limit if worker.memory_limit else 0)

    def _note_memory(self, pool: PoolHistory, peak: int, share: float) -> None:
        self._most_on_a_node = max(self._most_on_a_node, share)
        for total in (self.history, pool):
            total.peak_worker_memory = max(total.peak_worker_memory, peak)

    def _note_departure(self, worker: WorkerState, expected: bool) -> None:
        self._read_worker(worker)
        self._meters.pop(worker.address, None)
        if not expected:
            self._deaths.note_departure(worker)

    def _hear(self, node: NodeState, news: NodeUpdate) -> None:
        group, pool = self._run.record.group(node.group), self.history.pools[node.group]
        self._read(node.node, Meter(news["cpu_seconds"]), pool)
        for death in news["deaths"]:
            self._deaths.add_of_worker(node, death, knows_tasks=not group.gres)
            self._count_death(pool)
            if death["memory"]:
                self._note_memory(pool, death["memory"], death["memory"] / group.memory_per_worker)
                killer = OOM_KILLER if OOM_KILLER in death["cause"] else "its agent"
                self._fleet.note(f"A worker on {node.host} ran out of memory, and was ended by {killer}.")

    def _note_loss(self, job: WorkerJob, outcome: Outcome) -> None:
        self._deaths.add_of_job(job, outcome)
        self._count_death(self.history.pools[job.array.group])

    def _count_death(self, pool: PoolHistory) -> None:
        pool.death_count += 1
        self._saved_at = 0

    def _worker_jobs(self) -> dict[str, WorkerJob]:
        return {f"{job.array.number}.{job.task}": job for job in chain(self._fleet.jobs, self._retirements.jobs)}

    def _holds(self, jobs: dict[str, WorkerJob], now: float) -> Iterator[tuple[str, HeldResources]]:
        record, reports = self._run.record, self._scheduler.agents.reports
        yield "scheduler", self._own_hold
        for name, job in jobs.items():
            group, workers = record.group(job.array.group), job.array.workers_on(0) * len(job.nodes)
            nodes = [reports[node] for node in job.nodes if node in reports]
            self._jobs[job.array.job_id] = None
            if since := min((node.job_started for node in nodes), default=job.running_since):
                self.history.first_job_started = min(self.history.first_job_started or since, since)
                cores = sum(node.cpus for node in nodes) or workers * group.threads
                yield name, HeldResources(since, cores, workers if group.gres else 0, group.name)
        for row in self._fleet.client_rows:
            self._jobs[row.job_id] = None
            if row.state == "RUNNING":
                hold = HeldResources(now, record.spec.clients.cpus or self._own_hold.cores)
                yield row.slurm_id, self._client_holds.setdefault(row.slurm_id, hold)

    def _observe_jobs(self, now: float, elapsed: float) -> None:
        holds = dict(self._holds(jobs := self._worker_jobs(), now))
        self._holdings.update(self.history, holds, now)
        # Tasks that began and ended between two looks may have run anywhere.
        missed = self._tasks_finished != self._scheduler.task_times.count and not any(j.tasks for j in jobs.values())
        self._tasks_finished = self._scheduler.task_times.count
        self._needed_at = {
            name: now
            if missed or job.tasks or job.nbytes or not job.connected_workers
            else self._needed_at.get(name, now)
            for name, job in jobs.items()
        }
        for name, pool in self.history.pools.items():
            own = {job: hold for job, hold in holds.items() if hold.pool == name}
            self._pool_holdings[name].update(pool, own, now)
            pool.most_cores = max(pool.most_cores, pool.cores_held)
            pool.most_nodes = max(pool.most_nodes, sum(len(jobs[job].nodes) for job in own))
            spare = (hold.cores for job, hold in own.items() if now - self._needed_at[job] > SPARE_SECONDS)
            pool.core_seconds_spare += elapsed * sum(spare)

    def _observe_workers(self, elapsed: float) -> None:
        by_pool: defaultdict[str, list[WorkerState]] = defaultdict(list)
        for node in self._scheduler.agents.connected:
            by_pool[self._scheduler.agents.reports[node].group] += self._scheduler.workers_on([node])
        self._add_load(self.history, list(self._scheduler.workers.values()), elapsed)
        for name, workers in by_pool.items():
            self._add_load(pool := self.history.pools[name], workers, elapsed)
            if tasks := sum(len(worker.processing) for worker in workers):
                pool.most_tasks = max(pool.most_tasks, tasks + len(self._scheduler.queued))
            pool.peak_data = max(pool.peak_data, sum(worker.nbytes for worker in workers))

    @staticmethod
    def _add_load(total: History | PoolHistory, workers: Sequence[WorkerState], elapsed: float) -> None:
        total.most_workers = max(total.most_workers, len(workers))
        total.thread_seconds += elapsed * sum(worker.nthreads for worker in workers)
        total.busy_thread_seconds += elapsed * sum(min(len(w.processing), w.nthreads) for w in workers)

    def observe(self, *, is_last: bool = False) -> None:
        history, now, workers = self.history, time.time(), self._scheduler.workers.values()
        if (elapsed := now - history.time) < 1 and not is_last:
            return
        history.time, history.is_final = now, is_last
        before, self._busy_seconds = self._busy_seconds, _busy_seconds()
        if self._fleet.ready_at and self._busy_seconds - before > _SATURATED * elapsed:
            history.saturated_seconds += elapsed
        self._observe_workers(elapsed)
        self._observe_jobs(now, elapsed)
        is_sample_due = not history.samples or now - history.samples[-1][0] >= self._sample_seconds or is_last
        is_save_due = now - self._saved_at >= min((now - self._own_hold.since) / 20, SAVE_SECONDS) or is_last
        if is_sample_due or is_save_due:
            for worker in workers:
                self._read_worker(worker)
            self._read("scheduler", own := Meter(*read_meter()))  # type: ignore[arg-type]
            history.peak_scheduler_memory = own.peak_memory
        if is_sample_due:
            self._sample(now, list(workers))
        if is_save_due and (is_last or not self._writing or self._writing.done()):
            self._save()
        if is_last:
            self._writer.shutdown()

    def _sample(self, now: float, workers: Sequence[WorkerState]) -> None:
        samples = self.history.samples
        sample = Sample(
            time=round(now, 1),
            workers=len(workers),
            memory=sum(worker.metrics.get("memory", 0) for worker in workers),
            cpu_seconds=round(self.history.core_seconds_used, 2),
            memory_limit=sum(worker.memory_limit or 0 for worker in workers),
            fullest=round(self._most_on_a_node, 3),
            **self.history.bytes_moved,
        )
        samples.append(list(sample))  # type: ignore[arg-type]
        self._most_on_a_node = 0
        if len(samples) > _MOST_SAMPLES:
            fullest = Sample._fields.index("fullest")
            for dropped, kept in zip(samples[1::2], samples[2::2], strict=False):
                kept[fullest] = max(kept[fullest], dropped[fullest])
            del samples[1::2]
            self._sample_seconds *= 2

    def _save(self) -> None:
        history, times, self._saved_at = self.history, self._scheduler.task_times, time.time()
        history.jobs, history.task_count = list(self._jobs)[-_MOST_JOBS:], times.count
        history.task_kinds, history.slow_node = times.summary()
        history.death_count, history.deaths = self._deaths.count, self._deaths.listed()
        history.failed_task_count, history.failed_tasks = self._failures.count, self._failures.first
        history.unfinished_task_count = self._failures.unfinished()
        self._writing = self._writer.submit(self._write, json.dumps(encode(history), separators=(",", ":")))

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A full disk is noted when the state is written.
            write_text(self._run.history_file, text)


def _busy_seconds() -> float:
    """Of this thread, which is the scheduler's loop: on a core, or waiting for one."""
    waiting = read_line(Path("/proc/thread-self/schedstat")).split()[1:2]
    return time.thread_time() + sum(map(int, waiting)) / 1e9
