"""dask-jobqueue's job class: from arguments and jobqueue.yaml to the batch script that they describe."""

from __future__ import annotations

import asyncio
import math
import os
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import format_bytes, parse_bytes
from distributed import Security
from distributed.deploy.spec import ProcessInterface

from ibstack.core.errors import InputError
from ibstack.core.settings import value_types
from ibstack.core.units import GIB, MIB
from ibstack.host.settings.jobqueue import DASK_WORKER, OLD_NAMES, default_processes, reading_of

_DEFAULTS = {"name": "dask-worker", "shebang": "#!/usr/bin/env bash"}
# dask-jobqueue ships these in its own section, which is absent where it is not installed.
_DEFAULTS_OF_SLURM = {"death_timeout": 60, "walltime": "00:30:00"}


class SLURMJob(ProcessInterface):
    """dask-jobqueue's SLURMJob, to subclass as a `job_cls`. SLURMCluster submits what its `job_script()` asks for.

    An argument beats jobqueue.yaml unless it is None. A job that is awaited by itself is submitted as it stands, with
    Dask's own workers.
    """

    config_name = "slurm"
    submit_command = "sbatch"
    cancel_command = "scancel"
    job_id_regexp = r"(?P<job_id>\d+)"
    _script_template = "%(shebang)s\n\n%(job_header)s\n%(job_script_prologue)s\n%(worker_command)s\n"

    def __init__(
        self,
        scheduler: str | None = None,
        name: str | None = None,
        queue: str | None = None,
        project: str | None = None,
        account: str | None = None,
        walltime: str | int | None = None,
        job_cpu: int | None = None,
        job_mem: str | int | None = None,
        config_name: str | None = None,
        *,
        cores: int | None = None,
        memory: str | int | None = None,
        processes: int | None = None,
        nanny: bool = True,
        protocol: str | None = None,
        security: Security | None = None,
        interface: str | None = None,
        death_timeout: float | str | None = None,
        local_directory: str | None = None,
        extra: Sequence[str] | None = None,
        worker_command: str | None = None,
        worker_extra_args: Sequence[str] | None = None,
        job_extra: Sequence[str] | None = None,
        job_extra_directives: Sequence[str] | None = None,
        env_extra: Sequence[str] | None = None,
        job_script_prologue: Sequence[str] | None = None,
        job_script_epilogue: Sequence[str] | None = None,
        header_skip: Iterable[str] | None = None,
        job_directives_skip: Iterable[str] | None = None,
        log_directory: str | None = None,
        shebang: str | None = None,
        python: str | None = None,
        job_name: str | None = None,
    ):
        super().__init__()
        self.scheduler, self.name, self.config_name = scheduler, name, config_name or self.default_config_name()
        self.job_id: str | None = None
        self._take_size(self._value("cores", cores), self._value("memory", memory), self._value("processes", processes))
        self.job_name = self._value("name", job_name)
        self.shebang = self._value("shebang", shebang)
        self.log_directory = self._value("log_directory", log_directory)
        if self.log_directory:
            os.makedirs(self.log_directory, exist_ok=True)
        self.job_extra_directives = _as_list(self._renamed("job_extra", job_extra, job_extra_directives))
        self.job_directives_skip = set(_as_list(self._renamed("header_skip", header_skip, job_directives_skip)))
        self._job_script_prologue = _as_list(self._renamed("env_extra", env_extra, job_script_prologue))
        self._job_script_epilogue = _as_list(self._value("job_script_epilogue", job_script_epilogue))

        logs, memory_asked = self.log_directory, self._value("job_mem", job_mem)
        self.job_header = self._header(
            {
                "-J ": self.job_name,
                "-e ": logs and f"{logs}/{self.job_name or 'worker'}-%J.err",
                "-o ": logs and f"{logs}/{self.job_name or 'worker'}-%J.out",
                "-p ": self._value("queue", queue),
                "-A ": self._renamed("project", project, account),
                "-n ": 1,
                "--cpus-per-task=": self._value("job_cpu", job_cpu) or self.worker_cores,
                "--mem=": _in_whole_units(self.worker_memory) if memory_asked is None else memory_asked,
                "-t ": self._value("walltime", walltime),
            }
        )

        module = self._value("worker_command", worker_command) or DASK_WORKER
        words = [self._value("python", python) or sys.executable, "-m", module, scheduler, "--name", name]
        words += ["--nthreads", self.worker_process_threads, "--memory-limit", self.worker_process_memory]
        if module == DASK_WORKER:
            words += _options({"--nworkers": self.worker_processes if self.worker_processes > 1 else None})
            words.append("--nanny" if nanny else "--no-nanny")
        words += _options({"--death-timeout": self._value("death_timeout", death_timeout)})
        words += _options({"--local-directory": self._value("local_directory", local_directory)})
        words += _as_list(self._renamed("extra", extra, worker_extra_args))
        words += _options({"--interface": self._value("interface", interface), "--protocol": protocol})
        if security:
            files = security.get_tls_config_for_role("worker")
            words += _options({f"--tls-{name.replace('_', '-')}": files[name] for name in ("ca_file", "cert", "key")})
        self._command_template = " ".join(map(str, words))

    @classmethod
    def default_config_name(cls) -> str:
        if not cls.config_name:
            raise InputError(f"config_name is not set in {cls.__name__}.", "name its section of jobqueue.yaml there.")
        return cls.config_name

    def _value(self, key: str, argument: Any) -> Any:
        if argument is not None:
            return argument
        defaults = _DEFAULTS | (_DEFAULTS_OF_SLURM if self.config_name == "slurm" else {})
        return dask.config.get(f"jobqueue.{self.config_name}.{key}", defaults.get(key))

    def _renamed(self, old_name: str, old_argument: Any, argument: Any) -> Any:
        """The old name counts only where the new one is empty, in the arguments and in jobqueue.yaml."""
        name = OLD_NAMES[old_name]
        old, new = self._value(old_name, old_argument), self._value(name, argument)
        if old is None:
            return new
        message = f"{old_name} has been renamed to {name}, which wins if both are set. Look in jobqueue.yaml too."
        warnings.warn(message, FutureWarning, stacklevel=3)
        return new or old

    def _take_size(self, cores: Any, memory: Any, processes: Any) -> None:
        if not cores or not memory:
            example = f"SLURMCluster(cores={cores or 8}, memory={memory or '24GB'!r})"
            raise InputError("a job needs its cores and its memory.", f"write {example}, or set them in jobqueue.yaml.")
        with reading_of("cores"):
            self.worker_cores: int = _count(cores)
        with reading_of("processes"):
            self.worker_processes: int = _count(processes) if processes else default_processes(self.worker_cores)
        try:
            self.worker_memory: int = parse_bytes(memory)
        except (ValueError, AttributeError) as error:
            raise InputError(f"memory: {memory!r} is not a size.", "write it like '24GB'.") from error

    def _header(self, values: dict[str, Any]) -> str:
        own = [f"#SBATCH {option}{value}" for option, value in values.items() if value not in (None, "")]
        kept = [line for line in own if not any(text in line for text in self.job_directives_skip)]
        return "\n".join([*kept, *(f"#SBATCH {directive}" for directive in self.job_extra_directives)])

    @property
    def worker_process_threads(self) -> int:
        return self.worker_cores // self.worker_processes

    @property
    def worker_process_memory(self) -> str:
        return format_bytes(self.worker_memory / self.worker_processes).replace(" ", "")  # type: ignore[arg-type]

    def job_script(self) -> str:
        """The job, as a batch script."""
        return self._script_template % {
            "shebang": self.shebang,
            "job_header": self.job_header,
            "job_script_prologue": "\n".join(filter(None, self._job_script_prologue)),
            "worker_command": "\n".join([self._command_template, *self._job_script_epilogue]),
        }

    async def start(self) -> None:
        with tempfile.NamedTemporaryFile("w", suffix=".sh") as script:
            script.write(self.job_script())
            script.flush()
            answer = await self._call([*shlex.split(self.submit_command), script.name])
        if not (found := re.search(self.job_id_regexp, answer)):
            raise RuntimeError(f"{self.submit_command} gave no job id: {answer!r}")
        self.job_id = found["job_id"]
        await super().start()

    async def close(self) -> None:
        if self.job_id:
            with suppress(RuntimeError):  # It has ended already.
                await self._call([*shlex.split(self.cancel_command), self.job_id])
        await super().close()

    @staticmethod
    async def _call(command: Sequence[str]) -> str:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        output, errors = (text.decode() for text in await process.communicate())
        if process.returncode:
            # Programs look for dask-jobqueue's words in this.
            status = f"Command exited with non-zero exit code.\nExit code: {process.returncode}"
            raise RuntimeError(f"{status}\nCommand: {shlex.join(command)}\nstdout:\n{output}\nstderr:\n{errors}")
        return output


def _count(value: Any) -> int:
    """It takes 8.0 and NumPy's integers too."""
    return int(value_types.count().read(str(value).removesuffix(".0")))


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value or ())


def _options(values: dict[str, Any]) -> list[Any]:
    return [word for option, value in values.items() if value not in (None, "") for word in (option, value)]


def _in_whole_units(size: int) -> str:
    """Rounded up, to the largest unit that it fills."""
    unit, letter = (GIB, "G") if size >= GIB else (MIB, "M") if size >= MIB else (1024, "K")
    return f"{math.ceil(size / unit)}{letter}"
