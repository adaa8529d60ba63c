"""From SLURMCluster's arguments to settings, by way of the script that its job class writes. What is lost is named.

The script is the one source, so a subclass that changes a job in any way changes ibstack's too.
"""

import inspect
import logging
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings import value_types
from ibstack.core.settings.conflict_rules import option_name
from ibstack.core.settings.spec import KEYS
from ibstack.core.slurm.jobs import granted_memory, has_memory_option
from ibstack.core.units import MIB, format_size, slurm_seconds
from ibstack.deploy import job_prologue, job_script
from ibstack.deploy.scheduler_options import read_scheduler_options
from ibstack.deploy.slurm_job import SLURMJob
from ibstack.host.settings.jobqueue import DASK_WORKER, Conversion, dask_bytes, dask_seconds, reading_of
from ibstack.host.settings.layers import merge_settings, normal

JOB_NAME = "dummy-name"
"""The name that dask-jobqueue gives to the sample job from which `job_script()` is made."""
ARGUMENT_NAMES = {
    "workers_per_node": "processes",
    "threads": "cores / processes",
    "memory_per_worker": "memory / processes",
    "time": "walltime",
    "slurm.options": "job_extra_directives, job_cpu and job_mem",
    "--partition": "queue",
}
_MEANT = {
    "mem": "memory",
    "partition": "queue",
    "time": "walltime",
    "workers": "n_workers",
    "workers_per_node": "processes",
    "threads": "cores",
    "nodes": "n_workers, or cluster.scale(jobs=...)",
}
_OF_THE_CLUSTER = ("asynchronous", "n_workers", "scheduler_options", "shared_temp_directory", "silence_logs")
_SIZE_OPTIONS = ("--nodes", "--ntasks", "--ntasks-per-node")
_WAYS_TO_SUBMIT = ("start", "close", "job_file", "_submit_job", "_close_job", "_call")
_WORKER_COMMANDS = (DASK_WORKER, "dask worker")
# A worker gives up on an absent scheduler after this long, which meets any death_timeout from here up.
_GIVES_UP_SECONDS = 30
_LEAST_MEMORY = 32 * MIB


@dataclass(frozen=True)
class ClusterArguments:
    """The arguments of SLURMCluster that do not go to the job class."""

    name: str | None = None
    protocol: str | None = None
    security: Any = None
    scheduler_cls: type | None = None
    scheduler_options: Mapping[str, Any] | None = None
    shared_temp_directory: str | None = None
    silence_logs: Any = None


@dataclass(frozen=True)
class JobShape:
    cores: int
    memory: int
    processes: int
    name: str


@dataclass(frozen=True)
class Reading:
    job: Any
    """An object of the job class, which stands for all jobs."""
    shape: JobShape
    scheduler_options: dict[str, Any]
    settings: dict[str, Any]
    warnings: list[str]


def read_arguments(job_cls: Any, options: Mapping[str, Any], cluster: ClusterArguments) -> Reading:
    """`options` are those of the job class, with its config_name."""
    section = f"jobqueue.{options['config_name']}"
    if section != "jobqueue.slurm" and dask.config.get(section, None) is None:
        raise InputError(f"config_name: Dask's configuration has no {section}.", "see jobqueue.yaml.")
    given = cluster.scheduler_options
    if given is None:
        given = dask.config.get(f"{section}.scheduler_options", None) or {}
    scheduler = {"protocol": cluster.protocol, "security": cluster.security} | {normal(k): v for k, v in given.items()}
    if "host" not in scheduler:
        scheduler.setdefault("interface", options.get("interface"))
    job = _make_job(job_cls, options)
    return _Reader(job, cluster).read(scheduler, is_named=bool(options.get("job_name")))


def _make_job(job_cls: Any, options: Mapping[str, Any]) -> Any:
    try:
        job = job_cls(job_script.SCHEDULER_MARK, name=JOB_NAME, **options)
    except TypeError as error:
        if not (found := re.search(r"unexpected keyword argument '(\w+)'", str(error))):
            raise
        # Lists, such as a prologue, may hold tokens.
        shown = {name: ... if isinstance(value, list | tuple) else value for name, value in options.items() if value}
        message = f"unexpected keyword argument {found[1]!r} for SLURMCluster, whose job_kwargs are {shown}."
        raise InputError(message.replace("Ellipsis", "..."), _hint_for(found[1])) from None
    if "SLURMJob" not in [base.__name__ for base in type(job).__mro__] and "#SBATCH" not in job.job_script():
        raise InputError(f"job_cls: {type(job).__name__} makes no job for Slurm.", "derive it from SLURMJob.")
    return job


def _hint_for(name: str) -> str:
    if name in _MEANT:
        return f"did you mean {_MEANT[name]}?"
    if any(key.partition(".")[0] == name for key in KEYS):
        return f"ibstack's own settings go in settings={{{name!r}: ...}}."
    return suggest(
        name, sorted({*inspect.signature(SLURMJob).parameters, *_OF_THE_CLUSTER} - {"scheduler"}), "arguments"
    )


class _Options:
    """Command-line options, from which a reader takes those that it knows."""

    def __init__(self, options: list[str]):
        self.rest = options

    def take(self, *names: str) -> dict[str, str]:
        """The last value of each that is there."""
        taken = {name: value for name, _, value in (option.partition("=") for option in self.rest) if name in names}
        self.rest = [option for option in self.rest if option_name(option) not in names]
        return taken


class _Reader:
    def __init__(self, job: Any, cluster: ClusterArguments):
        self._job, self._cluster, self._script = job, cluster, job_script.parse(job.job_script())
        self._settings: dict[str, Any] = {"dask": {}}
        self._lost: list[str] = []
        self._directives = _Options([*self._script.directives, *self._commands()])
        self._worker = _Options(list(self._script.worker_options))

    def _lose(self, what: str, reason: str) -> None:
        self._lost.append(f"{what}: {reason}.")

    def read(self, scheduler_options: dict[str, Any], *, is_named: bool) -> Reading:
        job = self._job
        files = self._directives.take("--chdir", "--output", "--error", "--job-name")
        name = files.get("--job-name") or job.job_name or "dask-worker"
        if is_named or name != job.job_name:
            self._lose("job_name exactly", f"Slurm's names of the jobs only start with {name}")
        python, is_dask_worker = self._launcher()
        verbatim = self._size_and_time()
        processes = self._workers(is_dask_worker, [*verbatim, *self._directives.rest])
        self._prologue(files)
        network = self._worker.take("--protocol", "--interface")
        servers, lost = read_scheduler_options(scheduler_options, network.get("--protocol"), network.get("--interface"))
        self._what_has_no_counterpart()
        rest = {
            "processes": processes,
            "python": python,
            "log_directory": job.log_directory,
            "job_extra_directives": list(map(shlex.quote, self._directives.rest)),
            "worker_extra_args": list(map(shlex.quote, self._worker.rest)),
        }
        conversion = Conversion(rest, has_packaged_defaults=False)
        conversion.convert()
        settings = merge_settings(conversion.settings, servers, self._settings)
        settings["slurm.options"] = [*verbatim, *conversion.settings.get("slurm.options", ())]
        warnings = [f"ibstack does not honour {line}" for line in (*self._lost, *lost, *conversion.lost)]
        shape = JobShape(job.worker_cores, job.worker_memory, processes, name)
        return Reading(job, shape, scheduler_options, settings, warnings)

    def _commands(self) -> list[str]:
        """Gives the options in the job class's submit command, which beat those of the script."""
        submit, cancel = shlex.split(self._job.submit_command), shlex.split(self._job.cancel_command)
        end = next((place + 1 for place, word in enumerate(submit) if Path(word).name == "sbatch"), len(submit))
        if submit[:end] != ["sbatch"]:
            self._settings["slurm.submit_command"] = submit[:end]
        if cancel != ["scancel"]:
            self._settings["slurm.cancel_command"] = cancel
        return [option for option in job_script.options_in(shlex.join(submit[end:])) if option != "--parsable"]

    def _launcher(self) -> tuple[str, bool]:
        """The command of a Python other than this one, and whether it starts Dask's own workers."""
        words = list(self._script.launcher)
        if "-m" in words:
            python, command = words[: words.index("-m")], " ".join(words[words.index("-m") + 1 :])
        else:
            python, command = [sys.executable], " ".join(words)
        if command not in _WORKER_COMMANDS:
            self._lose(
                "worker_command", f"ibstack starts the workers itself, not by {command}; for GPUs set gpus_per_node"
            )
        if len(python) == 1 and re.fullmatch(r"python[\d.]*", python[0]):  # The prologue decides which that is.
            self._settings["python_env"] = python.pop()
        return "" if python == [sys.executable] else shlex.join(python), command in _WORKER_COMMANDS

    def _size_and_time(self) -> list[str]:
        """Gives the options that go to sbatch as they stand, in the place of ibstack's own."""
        size = self._directives.take(*_SIZE_OPTIONS)
        verbatim = self._directives.take("--cpus-per-task", "--dependency")
        omit = ["--dependency"] if "--dependency" in verbatim else []
        if "--cpus-per-task" not in verbatim or set(size.values()) - {"1"}:
            verbatim |= size or {"--nodes": "1"}
            omit += [*_SIZE_OPTIONS, "--cpus-per-task", "--mincpus"]
            self._settings["nodes_per_job"] = 1
        time = self._directives.take("--time")
        if time and slurm_seconds(time["--time"]):
            self._directives.rest.append(f"--time={time['--time']}")
        elif time.get("--time", "0").lower() in ("0", "-1", "infinite", "unlimited"):
            verbatim |= time
            omit.append("--time")
            self._settings["time"] = "30m"  # For the plan only. The scheduler asks Slurm what a job has got.
        else:
            raise InputError(
                f"walltime: {time['--time']!r} is not a time that sbatch reads.", "write it like '12:00:00'."
            )
        if omit:
            self._settings["slurm.omit"] = omit
        if not has_memory_option(self._directives.rest):
            self._settings["slurm.memory_request"] = "none"
        return [f"{name}={value}" for name, value in verbatim.items()]

    def _workers(self, is_dask_worker: bool, sbatch_options: list[str]) -> int:
        job, settings = self._job, self._settings
        given = self._worker.take("--nworkers", "--nthreads", "--memory-limit", "--death-timeout", "--name")
        with reading_of("worker_extra_args"):
            processes: int = value_types.count().read(
                given.get("--nworkers", 1 if is_dask_worker else job.worker_processes)
            )
            threads = settings["threads"] = max(value_types.count(0).read(given.get("--nthreads", 0)), 1)
            limit = self._memory_limit(given.get("--memory-limit", "auto"), processes)
        # The planner keeps its limits within what the job asks for. dask-jobqueue leaves that to the user.
        room = granted_memory(sbatch_options, processes * threads, 0) or sys.maxsize
        settings["memory_per_worker"] = max(
            min(limit or job.worker_memory // processes, room // processes), _LEAST_MEMORY
        )
        if limit != settings["memory_per_worker"]:
            settings["dask"]["ibstack.memory-limit"] = limit
        with reading_of("death_timeout"):
            patience = dask_seconds(given.get("--death-timeout", "0"))
        if patience and not _GIVES_UP_SECONDS <= patience < 600:
            self._worker.rest.append(f"--death-timeout={patience}")
        if given.get("--name", JOB_NAME) != JOB_NAME:
            self._lose("the worker option --name", "it names the workers itself")
        self._lifetime()
        return processes

    def _memory_limit(self, text: str, processes: int) -> int:
        """Reads --memory-limit as bytes. 0 means no limit."""
        job = self._job
        if text.lower() in ("0", "none"):
            return 0
        if text == job.worker_process_memory:  # That is rounded.
            limit = job.worker_memory // job.worker_processes
        elif text == "auto":
            limit = job.worker_memory // processes
        elif re.fullmatch(r"0?\.\d+|1(\.0*)?", text):
            limit = job.worker_memory * float(text)
        else:
            limit = dask_bytes(text)
        if limit < _LEAST_MEMORY:
            message = (
                f"memory: {format_size(int(limit))} for each of {processes} processes is too little to start Python."
            )
            raise InputError(message, "memory is that of a whole job; check its unit, or lower processes.")
        return int(limit)

    def _lifetime(self) -> None:
        keys = {"--lifetime": "duration", "--lifetime-stagger": "stagger"}
        values: dict[str, Any] = {keys[name]: value for name, value in self._worker.take(*keys).items()}
        with reading_of("worker_extra_args"):
            values = {key: f"{dask_seconds(value)}s" for key, value in values.items()}
        if restarts := self._worker.take("--lifetime-restart", "--no-lifetime-restart"):
            values["restart"] = list(restarts)[-1] == "--lifetime-restart"
        self._settings["dask"] |= {f"distributed.worker.lifetime.{key}": value for key, value in values.items()}

    def _prologue(self, files: dict[str, str]) -> None:
        flags, lines = job_prologue.bash_flags(self._script.shebang), list(self._script.prologue)
        if flags is None or flags - {"e", "l"}:
            self._lose("shebang", "the prologue runs in bash, of whose options only -e and -l count")
        if folder := self._worker.take("--local-directory").get("--local-directory"):
            if re.search(r"`|\$\(|\$\{\w*[^\w}]", folder):  # It is shell, of more kinds than `scratch` expands.
                lines.append(f'DASK_JOB_SCRATCH="{folder}"')
                folder = "$DASK_JOB_SCRATCH"
            self._settings["scratch"] = folder
        if lines or flags or files.keys() - {"--job-name"}:
            self._settings["prologue"] = [*job_prologue.opening_lines(flags or set(), files), *lines, "true"]

    def _what_has_no_counterpart(self) -> None:
        cluster = self._cluster
        if getattr(cluster.scheduler_cls, "__module__", "distributed").split(".")[0] != "distributed":
            hint = "remove it. A SchedulerPlugin can change what the scheduler does."
            raise InputError("ibstack cannot use scheduler_cls: it has its own.", hint)
        for base in type(self._job).__mro__:
            if base.__module__.partition(".")[0] not in ("dask_jobqueue", "distributed", "ibstack"):
                for method in sorted(vars(base).keys() & _WAYS_TO_SUBMIT):
                    self._lose(f"job_cls's {base.__name__}.{method}", "it submits and cancels the jobs itself")
        if self._worker.take("--no-nanny"):
            self._lose("nanny=False", "workers are always supervised, and may start processes of their own")
        if self._script.epilogue:
            self._lose("job_script_epilogue", "nothing runs after the workers; the scratch folder is removed for you")
        if self._script.redirections:
            self._lose(f"`{self._script.redirections}` after the workers' command", "use --output, or log_directory")
        if "$" in (cluster.name or ""):
            self._lose("the variables in name", "it names the workers itself")
        if cluster.shared_temp_directory:
            self._lose("shared_temp_directory", "a run keeps its certificate in its own directory")
        level = logging.ERROR if cluster.silence_logs is None else cluster.silence_logs
        if not level or re.fullmatch(r"(?i)debug|info|[12]?\d", str(level)):
            self._lose("silence_logs", "the scheduler writes to its own log, which `ibstack logs` prints")
