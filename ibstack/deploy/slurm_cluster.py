"""`ibstack.SLURMCluster`: dask-jobqueue's class, on an ibstack run that ends with its owner."""

from __future__ import annotations

import asyncio
import atexit
import copy
import html
import logging
import math
import os
import re
import time
import warnings
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed import Scheduler, Security
from distributed.core import Status
from distributed.utils import NoOpAwaitable
from tornado.ioloop import PeriodicCallback

from ibstack.core.errors import IbstackError, InputError, suggest
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import JobState
from ibstack.deploy import job_script
from ibstack.deploy.calling_python import callers_settings
from ibstack.deploy.jobqueue_arguments import ARGUMENT_NAMES, ClusterArguments, read_arguments
from ibstack.deploy.run_handle import RunHandle, notes_of_nodes
from ibstack.deploy.scheduler_view import SchedulerView
from ibstack.deploy.slurm_job import SLURMJob
from ibstack.host.runs.python_submit import SubmitRequest
from ibstack.host.runs.scaling import adapt_request
from ibstack.host.settings.layers import merge_settings
from ibstack.runtime.dask_internals.cluster import RemoteCluster

logger = logging.getLogger("ibstack")
_NOTES_SECONDS = 2
_ADAPT_SECONDS = 60
# The program sizes and names this run, whatever a settings file says for `ibstack submit`.
_NOT_FROM_FILES = ("adapt", "cpu_workers", "gpus_per_node", "here", "name", "pools")
_ADAPT_OPTIONS = (
    *(end + unit for end in ("minimum", "maximum") for unit in ("", "_jobs", "_cores", "_memory")),
    *("interval", "wait_count", "target_duration", "worker_key", "Adaptive"),
)


@dataclass(frozen=True)
class Adaptation:
    """What adapt() returns. The run's scheduler does the adapting."""

    minimum: float
    maximum: float
    stop: Callable[[], object]
    adapt: Callable[[], Awaitable[None]]
    """Awaiting it waits until the jobs for the minimum are queued."""


class SLURMCluster(RemoteCluster):
    """dask-jobqueue's SLURMCluster, with [its arguments](slurmcluster.md#arguments) and its jobqueue.yaml.

    - cores : the CPUs of each job
    - memory : the memory of each job, such as "24GB"
    - settings : ibstack's own, as for `Cluster`. They beat the rest

    It starts with no workers, and its scheduler is on this host. Workers run on this Python, with no container unless
    an image is named. The run ends with this process.

    `wait_for_workers`, `get_client`, `get_logs`, `scheduler_address`, `scheduler_info`, `close` and `with` are those
    of any Dask cluster.
    """

    job_cls: Any = SLURMJob
    _adaptive: Any

    def __init__(
        self,
        n_workers: int = 0,
        job_cls: Any = None,
        loop: Any = None,
        security: Security | bool | None = None,
        shared_temp_directory: str | None = None,
        silence_logs: str | int = "error",
        name: str | None = None,
        asynchronous: bool = False,
        dashboard_address: str | None = None,
        host: str | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        scheduler_cls: type = Scheduler,
        interface: str | None = None,
        protocol: str | None = None,
        config_name: str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        **arguments: Any,
    ):
        for key, value in (("dashboard_address", dashboard_address), ("host", host)):
            if value is not None:
                hint = f"write scheduler_options={{{key!r}: {value!r}}}."
                raise InputError(f"pass {key!r} through 'scheduler_options', as dask-jobqueue demands.", hint)
        self.job_cls = job_cls or self.job_cls
        if not self.job_cls:
            raise InputError(
                f"job_cls is not set in {type(self).__name__}.", "leave it out, or derive one from SLURMJob."
            )
        config_name = config_name or self.job_cls.default_config_name()
        if interface is None:
            interface = dask.config.get(f"jobqueue.{config_name}.interface", None)
        if shared_temp_directory is None:
            shared_temp_directory = dask.config.get(f"jobqueue.{config_name}.shared_temp_directory", None)
        # The job gets no certificate: the run makes its own.
        self._job_kwargs = arguments | {
            "config_name": config_name,
            "interface": interface,
            "protocol": protocol,
            "security": None,
        }
        own = ClusterArguments(
            name, protocol, security, scheduler_cls, scheduler_options, shared_temp_directory, silence_logs
        )
        reading = read_arguments(self.job_cls, self._job_kwargs, own)
        for warning in reading.warnings:
            warnings.warn(warning, stacklevel=2)
        self._dummy_job, self._job, self._first_size = reading.job, reading.shape, n_workers
        self.shared_temp_directory = shared_temp_directory
        self.scheduler_spec: dict[str, Any] = {"cls": scheduler_cls, "options": reading.scheduler_options}
        self.new_spec: dict[str, Any] = {"cls": self.job_cls, "options": self._job_kwargs}
        if self._job.processes > 1:
            self.new_spec["group"] = [f"-{index}" for index in range(self._job.processes)]
        self._options_read = repr(self._job_kwargs)
        self._order = _order(reading.settings, settings or {}, arguments.get("job_name") or name or self._job.name)
        self._run: RunHandle | None = None
        self._adapt_options: dict[str, Any] = {}
        self._noted: set[str] = set()
        self._latest: Future[Any] | None = None
        self._jobs_asked: int | None = None
        """The jobs that the latest request asked for. Under `asynchronous` it may still be on its way."""
        # One thread, so that requests keep their order.
        self._requests = ThreadPoolExecutor(1, "ibstack")
        super().__init__(asynchronous=asynchronous, loop=loop, name=name)
        self.periodic_callbacks["notes"] = PeriodicCallback(self._pass_on_notes, _NOTES_SECONDS * 1000)
        atexit.register(self.release)
        if self.is_awaited:
            self._submitted = self._requests.submit(self._submit)
            return
        try:
            self._submit()  # In this thread, where Ctrl-C arrives.
            self.start_now()
        except BaseException:
            self.close()
            raise

    def _submit(self) -> None:
        try:
            self._run = RunHandle.submit(self._order)
        except InputError as error:
            raise _in_jobqueues_words(error) from None
        self._run.join()
        self.log(f"ibstack run {self.run_name}, with its logs in {self._directory().logs}")
        if file := self.scheduler_spec["options"].get("scheduler_file"):
            self._handle().write_scheduler_file(file)
        if self._first_size:
            self._request_jobs(math.ceil(self._first_size / self._job.processes))

    async def launch(self) -> tuple[str, Security]:
        if self.is_awaited:
            await asyncio.wrap_future(self._submitted)
        return self._handle().address(), self.security

    async def settle(self) -> None:
        if self._latest and not self._latest.done():
            await asyncio.to_thread(wait, [self._latest])

    def release(self) -> None:
        if os.getpid() != self._order.owner:  # a forked child
            return
        self._requests.shutdown(cancel_futures=True)
        atexit.unregister(self.release)
        self.status = Status.closed
        if self._run:
            self._run.stop()

    def check(self) -> None:
        self._directory().raise_if_ended()

    def _handle(self) -> RunHandle:
        if not self._run:
            raise RuntimeError("the cluster has not started: await it first")
        return self._run

    def _directory(self) -> RunDirectory:
        return self._handle().directory

    def _pass_on_notes(self) -> None:
        """Logs news such as a lost job, which the user would otherwise see only in `ibstack status`."""
        run = self._directory()
        state, ending = run.state(), run.ending()
        if self.status != Status.running:  # Its own close() is no news.
            return
        notes = [*state.notes, *notes_of_nodes(state, self._noted)] if state else []
        if ending:
            notes.append(str(run.error_for(ending)))
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self.log(note)
                logger.warning("ibstack: %s", note)

    def _in_turn(self, request: Callable[[], object], jobs: int | None = None) -> Awaitable[Any] | None:
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("the cluster is closed")
        if repr(self.new_spec["options"]) != self._options_read:
            warnings.warn(
                "ibstack does not honour changes to new_spec: make another cluster, or use pools.", stacklevel=3
            )
        if self.asynchronous:
            self._latest, self._jobs_asked = self._requests.submit(request), jobs
            return asyncio.wrap_future(self._latest)
        request()
        return None

    def _request_jobs(self, jobs: int) -> None:
        try:
            self._handle().scale(jobs * self._job.processes, drops_data=not jobs)
        except IbstackError as error:
            raise _in_jobqueues_words(error) from None

    def scale(  # type: ignore[override]
        self, n: int | None = None, jobs: int = 0, memory: str | int | None = None, cores: int | None = None
    ) -> Awaitable[Any] | None:
        """To the fewest jobs that give that many workers, jobs, memory or cores. It ends adapting."""
        wanted = [jobs if n is None else n / self._job.processes]
        wanted += [parse_bytes(memory or 0) / self._job.memory, (cores or 0) / self._job.cores]
        if min(wanted) < 0:
            raise InputError("a cluster's size cannot be negative.", "scale(0) gives up all workers.")
        self._adaptive, jobs = None, math.ceil(max(wanted))
        return self._in_turn(partial(self._request_jobs, jobs), jobs)

    def scale_up(self, n: int = 0, memory: str | int | None = None, cores: int | None = None) -> Awaitable[Any] | None:
        """As `scale`, but `n` counts jobs, as it does in dask-jobqueue."""
        return self.scale(jobs=n, memory=memory, cores=cores)

    def scale_down(self, workers: Iterable[str]) -> Awaitable[Any]:
        """End the jobs that have these names, or a worker of one of these names or addresses. It ends adapting."""
        connected, named = self.scheduler.workers, [workers] if isinstance(workers, str) else workers
        names = {connected[worker].name if worker in connected else str(worker) for worker in named}
        self._adaptive = None
        return self._in_turn(partial(self._end_jobs, names)) or NoOpAwaitable()

    def _end_jobs(self, names: Collection[str]) -> None:
        jobs = self._queued()
        ids = {job.job_id for job in jobs if job.node in names or not _worker_names(job).isdisjoint(names)}
        if leaving := tuple(job.node for job in jobs if job.job_id in ids):
            self._handle().scale(sum(job.workers for job in jobs if job.job_id not in ids), leaving=leaving)

    def adapt(self, *bounds: Any, **options: Any) -> Adaptation:  # type: ignore[override]
        """Follow the load between `minimum` and `maximum` workers, or their forms with `_jobs`, `_cores` and `_memory`.

        `interval`, `wait_count` and `target_duration` are as in Dask.
        """
        # Dask's first parameter is the class that adapts.
        names = ("Adaptive", "minimum", "maximum") if bounds and isinstance(bounds[0], type) else ("minimum", "maximum")
        if len(bounds) > len(names):
            raise InputError("adapt takes only its minimum and its maximum by position.", "name the other arguments.")
        options = dict(zip(names, bounds, strict=False)) | options
        if unknown := sorted(options.keys() - _ADAPT_OPTIONS):  # A misspelt maximum must not mean that there is none.
            raise InputError(f"adapt has no option {unknown[0]}.", suggest(unknown[0], _ADAPT_OPTIONS, "options"))
        options = {name: value for name, value in (self._adapt_options | options).items() if value is not None}
        unread = dict(options)
        minimum, maximum = self._bound(unread, "minimum"), self._bound(unread, "maximum")

        def setting(name: str) -> Any:
            return unread.pop(name, dask.config.get(f"distributed.adaptive.{name}"))

        patience = math.ceil(parse_timedelta(setting("interval"), "seconds") * setting("wait_count"))
        whole_jobs = math.ceil(minimum / self._job.processes) * self._job.processes
        wish = adapt_request(
            max(minimum, min(whole_jobs, maximum)), maximum, patience, parse_timedelta(setting("target_duration"))
        )
        for name in unread:
            warnings.warn(
                f"ibstack does not honour adapt's {name}: the run's scheduler does the adapting.", stacklevel=2
            )
        self._in_turn(lambda: self._handle().adapt(wish))
        self._adapt_options = {
            name: value for name, value in options.items() if name not in unread and "mum" not in name
        }
        self._adapt_options |= {"minimum": minimum, "maximum": maximum}
        adaptation = self._adaptive = Adaptation(minimum, maximum, self._stop_adapting, partial(self._reach, minimum))
        return adaptation

    async def _reach(self, workers: int) -> None:
        await self.settle()
        deadline = time.monotonic() + _ADAPT_SECONDS
        while len(self.plan) < workers and time.monotonic() < deadline:
            self.check()
            await asyncio.sleep(0.1)

    def _bound(self, options: dict[str, Any], end: str) -> Any:
        """Takes the options for the minimum or the maximum out of `options`, and returns that bound in workers."""
        job, is_lower = self._job, end == "minimum"
        bound = options.pop(end, dask.config.get(f"distributed.adaptive.{end}"))
        if f"{end}_jobs" in options:
            bound = options.pop(f"{end}_jobs") * job.processes
        for kind, of_a_job in (("cores", job.cores), ("memory", job.memory)):
            if f"{end}_{kind}" in options:
                workers = parse_bytes(options.pop(f"{end}_{kind}")) * job.processes / of_a_job
                bound = max(bound, math.ceil(workers)) if is_lower else min(bound, math.floor(workers))
        return bound if bound == math.inf else int(bound)

    def _stop_adapting(self) -> Awaitable[Any] | None:
        was_adapting, self._adaptive = self._adaptive, None
        is_needed = was_adapting and self.status == Status.running
        return self._in_turn(self._handle().stop_adapting) if is_needed else None

    def describe_scaling(self) -> str:
        state, mode = self._directory().state(), "Adaptive" if self._adaptive else "Manual"
        lines = [f"Scaling mode: {mode}", f"Workers: {len(self.observed)} of {state.expected if state else 0}"]
        return "<br>".join(map(html.escape, [*lines, f"ibstack run {self._directory().name}"]))

    def job_script(self) -> str:
        """One worker job, as dask-jobqueue would write it. Comments at its end have the options that ibstack submits."""
        script = str(self._dummy_job.job_script())
        if not self.scheduler_comm:
            return script
        script = script.replace(job_script.SCHEDULER_MARK, self.scheduler_address)
        return script + job_script.how_it_is_submitted(self._directory())

    @property
    def job_header(self) -> str:
        """Its #SBATCH lines."""
        return str(self._dummy_job.job_header)

    @property
    def job_name(self) -> str:
        """Slurm's names of the jobs start with this, unless the cluster has a name."""
        return self._job.name

    @property
    def run_name(self) -> str:
        """The name by which `ibstack status`, `ibstack logs` and `Cluster.attach` know the run."""
        return self._directory().name

    @property
    def dashboard_link(self) -> str:
        """The dashboard's link, with the run's secret. It follows distributed.dashboard.link."""
        return self._handle().dashboard_link() if self.scheduler_comm else ""

    @property
    def security(self) -> Security:
        """The run's certificate."""
        if self.is_awaited:  # A Client asks before it awaits the cluster.
            self._submitted.result()
        return self._handle().join()

    @property
    def scheduler(self) -> SchedulerView:
        """Its `address`, `ip`, `port`, `services` and `workers`. The scheduler itself is a process of its own."""
        contact = self.scheduler_spec["options"].get("contact_address")
        return SchedulerView(self.scheduler_address, contact, self.status, self.scheduler_info)

    def _queued(self) -> list[JobState]:
        if not self._run or self._directory().ending() or not (state := self._directory().state()):
            return []
        return [job for job in state.jobs if job.group == self._directory().record.groups[0].name]

    def _planned(self) -> list[JobState]:
        jobs = self._queued()
        if self._jobs_asked is None or not self._latest or self._latest.done():
            return jobs
        coming = [JobState(f"new.{index}", "", "", self._job.processes) for index in range(len(jobs), self._jobs_asked)]
        return [*jobs, *coming][: self._jobs_asked]

    @property
    def workers(self) -> dict[str, Any]:
        """The jobs that are queued or running, by name. Each is an object of `job_cls`, with its `job_id`."""
        return {job.node: self._job_object(job) for job in self._queued()}

    def _job_object(self, state: JobState) -> Any:
        job = copy.copy(self._dummy_job)
        job.name, job.job_id, job.status = state.node, state.job_id, Status.running
        job.scheduler = self.scheduler_address
        return job

    @property
    def worker_spec(self) -> Mapping[str, Any]:
        """The jobs that the cluster is to have, by name. Only `scale` and `adapt` change it."""
        return MappingProxyType({job.node: self.new_spec for job in self._planned()})

    @property
    def plan(self) -> set[str]:
        """The names of their workers."""
        return {name for job in self._planned() for name in _worker_names(job)}

    @property
    def requested(self) -> set[str]:
        """The names of the workers whose jobs are queued or running."""
        return {name for job in self._queued() for name in _worker_names(job)}


def _worker_names(job: JobState) -> set[str]:
    return {f"{job.node}-{index}" for index in range(job.workers)}


def _order(converted: dict[str, Any], own: Mapping[str, Any], name: str) -> SubmitRequest:
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:40].strip("-_.") or "dask"
    # As under dask-jobqueue, jobs that cannot all run at once wait their turn.
    fixed = {"workers": 0, "min_workers": 1, "name": f"{stem}-{os.urandom(3).hex()}"}
    defaults = {"scheduler.where": "here", "scratch": dask.config.get("temporary-directory", None)}
    settings = merge_settings(converted, fixed, own)
    return SubmitRequest(
        settings, defaults=defaults, unset=_NOT_FROM_FILES, owner=os.getpid(), caller=callers_settings()
    )


def _in_jobqueues_words(error: IbstackError) -> IbstackError:
    said = f"{error.message} {error.hint}"
    names = [
        f"{key} is {argument}" for key, argument in ARGUMENT_NAMES.items() if re.search(rf"(?<![\w.]){key}\b", said)
    ]
    hint = f"{error.hint} For SLURMCluster, {'; '.join(names)}." if names else error.hint
    return (InputError if isinstance(error, InputError) else IbstackError)(
        error.message, hint, error.log, error.excerpt
    )
