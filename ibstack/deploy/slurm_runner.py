"""`ibstack.SLURMRunner`: dask-jobqueue's class, for a script that srun starts once for each task."""

from __future__ import annotations

import atexit
import os
import re
import shlex
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Security
from distributed.core import Status

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.run.directory import RunDirectory, runs_index
from ibstack.core.settings.spec import Spec
from ibstack.deploy.calling_python import callers_settings
from ibstack.deploy.run_handle import RunHandle, notes_of_nodes
from ibstack.deploy.scheduler_options import read_scheduler_options
from ibstack.host.runs.python_submit import SubmitRequest
from ibstack.host.runs.readiness import wait_until_ready
from ibstack.host.settings.jobqueue import Conversion
from ibstack.host.settings.layers import merge_settings
from ibstack.runtime.dask_internals.cluster import RemoteCluster
from ibstack.runtime.dask_internals.worker_aliases import WorkerNumbers

_NOT_FROM_FILES = ("adapt", "cpu_workers", "gpus_per_node", "min_workers", "pools", "workers_per_node")


class WorldTooSmallException(IbstackError, RuntimeError):
    """srun has started too few tasks."""


@dataclass(frozen=True)
class _Step:
    """What srun tells each of its tasks."""

    job_id: int
    number: str
    rank: int
    tasks: int
    cpus_per_task: int
    run_name: str

    @staticmethod
    def read(variables: Mapping[str, str]) -> _Step:
        try:
            job_id, rank, tasks = (int(variables[f"SLURM_{name}"]) for name in ("JOB_ID", "PROCID", "NTASKS"))
        except KeyError as error:
            raise RuntimeError(f"SLURMRunner needs {error.args[0]}: start the script with `srun -n TASKS`.") from None
        number = variables.get("SLURM_STEP_ID", "")
        # srun's port sets the step apart from that of a requeued job, which has the same ids.
        name = "-".join(filter(None, ["runner", str(job_id), number, variables.get("SLURM_SRUN_COMM_PORT")]))
        return _Step(job_id, number, rank, tasks, int(variables.get("SLURM_CPUS_PER_TASK", 1)), name)


class SLURMRunner(RemoteCluster):
    """dask-jobqueue's SLURMRunner: `srun -n 10 python script.py` gives a scheduler, the script and 8 workers.

    Only one task goes past this call. It starts a run in the allocation, and waits for its workers. The other tasks wait
    for the end of the run, and exit. With `client=False` that task does so too. `settings` are ibstack's own.
    """

    _supports_scaling = False

    def __init__(
        self,
        scheduler: bool = True,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_class: str | None = None,
        worker_options: Mapping[str, Any] | None = None,
        client: bool = True,
        asynchronous: bool = False,
        loop: Any = None,
        *,
        scheduler_file: str | os.PathLike[str] | None = "scheduler-{job_id}.json",
        settings: Mapping[str, Any] | None = None,
    ):
        step = self._step = _Step.read(os.environ)
        if not scheduler:
            raise InputError("scheduler=False: ibstack's workers join only a scheduler of their own run.", "remove it.")
        first_worker = 2 if client else 1
        if step.tasks <= first_worker:
            message = f"SLURMRunner needs at least {first_worker + 1} tasks to have a worker, and has {step.tasks}."
            raise WorldTooSmallException(message, f"start the script with `srun -n {first_worker + 1}` or more.")
        self.proc_id, self.world_size, self.job_id = step.rank, step.tasks, step.job_id
        self.n_workers, self._first_worker = step.tasks - first_worker, first_worker
        converted, lost = _read_options(scheduler_options or {}, worker_class, worker_options or {})
        if step.rank != first_worker - 1:
            _exit_with_run(step.run_name)
        for warning in lost:
            warnings.warn(warning, stacklevel=2)
        file = scheduler_file or (scheduler_options or {}).get("scheduler_file")
        self.scheduler_file = Path(str(file).format(job_id=step.job_id)) if file else None
        self._owner = os.getpid()
        self._run: RunHandle | None = None
        super().__init__(asynchronous=asynchronous, loop=loop, name=step.run_name)
        atexit.register(self.release)
        try:
            self._submit(converted, settings or {})
            if not client:
                _exit_with_run(step.run_name)
            if not self.is_awaited:
                self.start_now()
        except BaseException:
            self.status = Status.closed  # It is released as Python exits, once the error has been shown.
            raise

    def _submit(self, converted: dict[str, Any], own: Mapping[str, Any]) -> None:
        step, cpus = self._step, self._step.cpus_per_task
        sizes = {"threads": cpus, "scheduler.cpus": cpus, "clients.cpus": cpus}
        if self._first_worker == 1:  # No task stands for a client, so the plan must keep no CPUs for one.
            sizes["check"] = False
        fixed = {"here": True, "workers": self.n_workers, "name": step.run_name}
        settings = merge_settings(sizes, converted, own, fixed)
        self._run = RunHandle.submit(
            SubmitRequest(settings, unset=_NOT_FROM_FILES, owner=self._owner, caller=callers_settings())
        )
        wait_until_ready(self._run.directory, None, None)
        for note in notes_of_nodes(state) if (state := self._run.directory.state()) else ():
            warnings.warn(note, stacklevel=3)
        if self.scheduler_file:
            self._run.write_scheduler_file(self.scheduler_file)

    async def launch(self) -> tuple[str, Security]:
        return self._handle().address(), self.security

    async def connected(self) -> None:
        await self.register_plugin(WorkerNumbers(self._first_worker))

    def release(self) -> None:
        if os.getpid() != self._owner:  # a forked child
            return
        atexit.unregister(self.release)
        self.status = Status.closed
        if not self._run:
            _cancel(self._step)
            return
        self._run.stop()
        if self.scheduler_file:
            self.scheduler_file.unlink(missing_ok=True)

    def check(self) -> None:
        self._handle().directory.raise_if_ended()

    def describe_scaling(self) -> str:
        return f"Workers: {len(self.observed)} of {self.n_workers}"

    def _handle(self) -> RunHandle:
        assert self._run
        return self._run

    @property
    def run_name(self) -> str:
        """The name by which `ibstack status`, `ibstack logs` and `ibstack.connect` know the run."""
        return self._step.run_name

    @property
    def dashboard_link(self) -> str:
        """The dashboard's link, with the run's secret. It follows distributed.dashboard.link."""
        return self._handle().dashboard_link()

    @property
    def security(self) -> Security:
        """The run's certificate."""
        return self._handle().join()


def _read_options(
    scheduler: Mapping[str, Any], worker_class: str | None, given: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Settings, and warnings. A worker's keywords are read as the options of `dask worker` that they stand for."""
    worker = {name: value for name, value in given.items() if value is not None and name != "scheduler_file"}
    settings, lost = read_scheduler_options(scheduler, worker.pop("protocol", None), worker.pop("interface", None))
    if resources := worker.pop("resources", None):
        settings["resources"] = resources
    if worker.get("memory_limit") == "auto":
        del worker["memory_limit"]
    elif isinstance(worker.get("memory_limit"), int | float) and worker["memory_limit"] > 1:
        worker["memory_limit"] = f"{int(worker['memory_limit'])}B"
    options = [
        shlex.quote(f"--{'worker-port' if name == 'port' else name.replace('_', '-')}={item}")
        for name, value in worker.items()
        for item in (value if isinstance(value, list | tuple) else [value])
    ]
    conversion = Conversion({"worker_extra_args": options}, has_packaged_defaults=False)
    conversion.convert()
    if worker_class and not re.fullmatch(r"(dask\.)?distributed(\.\w+)?\.(Worker|Nanny)", worker_class):
        lost.append("worker_class: ibstack starts the workers itself; for GPUs set gpus_per_node.")
    return merge_settings(settings, conversion.settings), [
        f"ibstack does not honour {line}" for line in lost + conversion.lost
    ]


def _exit_with_run(name: str) -> None:
    """Exits when the run ends. Where a site sets WaitTime, srun would kill the other tasks if this one left sooner."""
    deadline = time.monotonic() + Spec.startup_timeout
    while not (run := RunDirectory(runs_index() / name)).is_run():
        if time.monotonic() > deadline:
            raise IbstackError(f"run {name} has not been started.", "every task has to reach SLURMRunner.")
        time.sleep(1)
    while not (ending := run.ending()) and run.path.exists():
        time.sleep(1)
    sys.exit(1 if ending and ending.state == "failed" else 0)


def _cancel(step: _Step) -> None:
    """Ends all tasks of the step, which would otherwise wait for a run that never comes."""
    sys.stderr.flush()
    if step.number:
        with suppress(OSError):
            subprocess.run(["scancel", "--signal=TERM", f"{step.job_id}.{step.number}"], check=False)
