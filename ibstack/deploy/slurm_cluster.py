"""`ibstack.SLURMCluster`: dask-jobqueue's class, on an ibstack run that ends with its owner."""

from __future__ import annotations

import asyncio
import atexit
import html
import logging
import math
import os
import re
import warnings
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed import Security
from distributed.core import Status
from tornado.ioloop import PeriodicCallback

from ibstack.core.errors import IbstackError, InputError, suggest
from ibstack.core.run.directory import RunDirectory
from ibstack.deploy import job_script
from ibstack.deploy.caller import callers_settings
from ibstack.deploy.handle import RunHandle
from ibstack.deploy.jobqueue_arguments import ARGUMENT_NAMES, read_arguments
from ibstack.host.runs.orders import Order
from ibstack.host.runs.scaling import adapt_request
from ibstack.host.settings.layers import laid_over
from ibstack.runtime.dask_internals.cluster import RemoteCluster

logger = logging.getLogger("ibstack")
_NOTES_SECONDS = 2
# The program sizes and names this run, whatever a settings file says for `ibstack submit`.
_NOT_FROM_FILES = ("adapt", "cpu_workers", "gpus_per_node", "here", "name")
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


@dataclass(frozen=True)
class SchedulerElsewhere:
    address: str

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the scheduler is in another process, so it has no {name} here. "
            "Use cluster.scheduler_info, or client.run_on_scheduler()."
        )


class SLURMCluster(RemoteCluster):
    """dask-jobqueue's SLURMCluster, with its arguments and its jobqueue.yaml.

    It starts with no workers, and its scheduler is on this host. Workers run on this Python's environment, with its
    variables. The run ends with this process. `settings` are ibstack's own, as for `Cluster`, and beat the rest.

    `wait_for_workers`, `get_client`, `get_logs`, `scheduler_address`, `scheduler_info`, `close` and `with` are those
    of any Dask cluster.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        name: str | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        config_name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        **arguments: Any,
    ):
        config_name = config_name or "slurm"
        section = dask.config.get(f"jobqueue.{config_name}", {} if config_name == "slurm" else None)
        if section is None:
            raise InputError(f"config_name: Dask's configuration has no jobqueue.{config_name}.", "see jobqueue.yaml.")
        reading = read_arguments(arguments, section, config_name)
        named = ["ibstack does not honour the variables in name: it names the workers itself."] * ("$" in (name or ""))
        for warning in (*reading.warnings, *named):
            warnings.warn(warning, stacklevel=2)
        self._job, self._first_size = reading.job, n_workers
        self._order = _order(reading.settings, settings or {}, arguments.get("job_name") or name or self._job.name)
        self._run: RunHandle | None = None
        self._adaptation: Adaptation | None = None
        self._adapt_options: dict[str, Any] = {}
        self._noted: set[str] = set()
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
        if self._first_size:
            self._request_jobs(math.ceil(self._first_size / self._job.processes))

    async def launch(self) -> tuple[str, Security]:
        if self.is_awaited:
            await asyncio.wrap_future(self._submitted)
        return self._handle().address(), self.security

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
        """Of lost jobs and the like, which the user would otherwise see only in `ibstack status`."""
        run = self._directory()
        state, ending = run.state(), run.ending()
        if self.status != Status.running:  # Its own close() is no news.
            return
        for note in (*(state.notes if state else ()), *([str(run.error_for(ending))] if ending else ())):
            if note not in self._noted:
                self._noted.add(note)
                self.log(note)
                logger.warning("ibstack: %s", note)

    def _in_turn(self, request: Callable[[], object]) -> Awaitable[Any] | None:
        if self.status in (Status.closing, Status.closed):
            raise RuntimeError("the cluster is closed")
        if self.asynchronous:
            return asyncio.wrap_future(self._requests.submit(request))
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
        self._adaptation = None
        return self._in_turn(partial(self._request_jobs, math.ceil(max(wanted))))

    def adapt(self, **options: Any) -> Adaptation:  # type: ignore[override]
        """Follow the load between `minimum` and `maximum` workers, or their forms with `_jobs`, `_cores` and `_memory`.

        `interval`, `wait_count` and `target_duration` are as in Dask.
        """
        for name in options.keys() - _ADAPT_OPTIONS:  # A misspelt maximum must not mean that there is none.
            raise InputError(f"adapt has no option {name}.", suggest(name, _ADAPT_OPTIONS, "options"))
        options = {name: value for name, value in (self._adapt_options | options).items() if value is not None}
        unread = dict(options)
        minimum, maximum = self._bound(unread, "minimum"), self._bound(unread, "maximum")

        def setting(name: str) -> Any:
            return unread.pop(name, dask.config.get(f"distributed.adaptive.{name}"))

        wait = math.ceil(parse_timedelta(setting("interval"), "seconds") * setting("wait_count"))
        whole_jobs = math.ceil(minimum / self._job.processes) * self._job.processes
        wish = adapt_request(
            max(minimum, min(whole_jobs, maximum)), maximum, wait, parse_timedelta(setting("target_duration"))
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
        self._adaptation = Adaptation(minimum, maximum, self._stop_adapting)
        return self._adaptation

    def _bound(self, options: dict[str, Any], end: str) -> Any:
        """In workers."""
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
        was_adapting, self._adaptation = self._adaptation, None
        is_needed = was_adapting and self.status == Status.running
        return self._in_turn(self._handle().stop_adapting) if is_needed else None

    def describe_scaling(self) -> str:
        state, mode = self._directory().state(), "Adaptive" if self._adaptation else "Manual"
        lines = [f"Scaling mode: {mode}", f"Workers: {len(self.workers)} of {state.expected if state else 0}"]
        return "<br>".join(map(html.escape, [*lines, f"ibstack run {self._directory().name}"]))

    def job_script(self) -> str:
        """One worker job, as a batch script."""
        return job_script.job_script(self._directory())

    @property
    def job_header(self) -> str:
        """Its #SBATCH lines."""
        return job_script.job_header(self._directory())

    @property
    def job_name(self) -> str:
        """With which Slurm's names of the jobs start, unless the cluster has a name."""
        return self._job.name

    @property
    def run_name(self) -> str:
        """The name by which `ibstack status`, `ibstack logs` and `Cluster.attach` know the run."""
        return self._directory().name

    @property
    def dashboard_link(self) -> str:
        """With the run's secret, and as distributed.dashboard.link says."""
        return self._handle().dashboard_link() if self.scheduler_comm else ""

    @property
    def security(self) -> Security:
        """The run's certificate."""
        if self.is_awaited:  # A Client asks before it awaits the cluster.
            self._submitted.result()
        return self._handle().join()

    @property
    def scheduler(self) -> SchedulerElsewhere:
        """It has only `address`: the scheduler is a process of its own."""
        return SchedulerElsewhere(self.scheduler_address)

    @property
    def workers(self) -> dict[str, Any]:
        """Those that are connected, by name."""
        return {worker["name"]: worker for worker in list(self.scheduler_info["workers"].values())}


def _order(converted: dict[str, Any], own: Mapping[str, Any], name: str) -> Order:
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:40].strip("-_.") or "dask"
    # As under dask-jobqueue, jobs that cannot all run at once wait their turn.
    fixed = {"workers": 0, "min_workers": 1, "name": f"{stem}-{os.urandom(3).hex()}"}
    defaults = {"scheduler.where": "here", "scratch": dask.config.get("temporary-directory", None)}
    settings = laid_over(callers_settings(), converted, fixed, own)
    return Order(settings, defaults=defaults, unset=_NOT_FROM_FILES, owner=os.getpid(), may_run_frozen=True)


def _in_jobqueues_words(error: IbstackError) -> IbstackError:
    said = f"{error.message} {error.hint}"
    names = [
        f"{key} is {argument}" for key, argument in ARGUMENT_NAMES.items() if re.search(rf"(?<![\w.]){key}\b", said)
    ]
    hint = error.hint + f" For SLURMCluster, {'; '.join(names)}." * bool(names)
    return (InputError if isinstance(error, InputError) else IbstackError)(
        error.message, hint, error.log, error.excerpt
    )
