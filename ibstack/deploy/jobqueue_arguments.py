"""From SLURMCluster's arguments and Dask's `jobqueue` configuration to settings. What is lost is said by name."""

import logging
import math
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings import kinds
from ibstack.core.settings.spec import KEYS
from ibstack.core.slurm.jobs import granted_cpus, has_memory_option
from ibstack.core.units import GIB, MIB
from ibstack.host.settings.jobqueue import HOST_SOFTWARE, OLD_NAMES, Conversion, dask_bytes, dask_seconds
from ibstack.host.settings.layers import normal

# Those that jobqueue.yaml can hold too.
_OF_A_JOB = (
    "account cores death_timeout interface job_cpu job_directives_skip job_extra_directives job_mem job_script_epilogue "
    "job_script_prologue local_directory log_directory memory processes python queue scheduler_options "
    "shared_temp_directory shebang walltime worker_command worker_extra_args"
)
_OF_THE_CLUSTER = "dashboard_address host job_cls job_name nanny protocol scheduler_cls security silence_logs"
_AS_DASK_KEYS = {"allowed_failures": "allowed-failures", "idle_timeout": "idle-timeout", "worker_ttl": "worker-ttl"}
# A worker gives up on an absent scheduler after this long, which meets any death_timeout from here up.
_GIVES_UP_SECONDS = 30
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


@dataclass(frozen=True)
class JobShape:
    cores: int
    memory: int
    processes: int
    name: str


@dataclass(frozen=True)
class Reading:
    settings: dict[str, Any]
    job: JobShape
    warnings: list[str]


def read_arguments(arguments: Mapping[str, Any], section: Mapping[str, Any], config_name: str) -> Reading:
    """An argument beats the section unless it is None, as in dask-jobqueue."""
    known = [*_OF_A_JOB.split(), *_OF_THE_CLUSTER.split(), *OLD_NAMES]
    for name in (name for name in arguments if name not in known):
        raise InputError(f"SLURMCluster got an unexpected keyword argument {name!r}.", _hint_for(name, known))
    given = {name: value for name, value in arguments.items() if value is not None}
    values = {normal(key): value for key, value in section.items() if normal(key) in known} | given
    if not values.get("cores") or not values.get("memory"):
        example = f"SLURMCluster(cores={values.get('cores') or 8}, memory={values.get('memory') or '24GB'!r})"
        raise InputError("a job needs its cores and its memory.", f"write {example}, or set them in jobqueue.yaml.")
    own = {name: values.pop(name) for name in _OF_THE_CLUSTER.split() if name in values}
    return _Reader(values, own, config_name).read(own.get("job_name") or section.get("name") or "dask-worker")


def _hint_for(name: str, known: list[str]) -> str:
    if name in _MEANT:
        return f"did you mean {_MEANT[name]}?"
    if any(key.partition(".")[0] == name for key in KEYS):
        return f"ibstack's own settings go in settings={{{name!r}: ...}}."
    return suggest(name, [*known, "n_workers"], "arguments")


class _Reader:
    def __init__(self, values: dict[str, Any], own: dict[str, Any], config_name: str):
        self._values, self._own = values, own
        self._scheduler = {normal(key): value for key, value in (values.pop("scheduler_options", None) or {}).items()}
        self._scheduler |= {name: own[name] for name in ("dashboard_address", "host") if name in own}
        self._taken = {
            name: self._scheduler.pop(name)
            for name in (*_AS_DASK_KEYS, "dashboard", "host", "protocol", "security")
            if name in self._scheduler
        }
        if _GIVES_UP_SECONDS <= dask_seconds(str(values.get("death_timeout") or 0)) < 600:
            del values["death_timeout"]
        if isinstance(values.get("job_directives_skip"), set):
            values["job_directives_skip"] = sorted(values["job_directives_skip"])
        section = values | {"scheduler_options": self._scheduler}
        self._conversion = Conversion(section, has_packaged_defaults=config_name == "slurm")
        self._settings, self._lose = self._conversion.settings, self._conversion.drop

    def read(self, job_name: str) -> Reading:
        self._conversion.convert()
        cores, memory = kinds.count().read(self._values["cores"]), dask_bytes(str(self._values["memory"]))
        job = JobShape(cores, memory, self._settings["workers_per_node"], job_name)
        self._ask_for_the_same_job(job)
        self._prologue()
        self._protocol()
        self._scheduler_options()
        self._process_options()
        return Reading(self._settings, job, [f"ibstack does not honour {line}" for line in self._conversion.lost])

    def _ask_for_the_same_job(self, job: JobShape) -> None:
        """With no memory on top, or a job that fills a node under dask-jobqueue would no longer fit."""
        settings, options = self._settings, list(self._settings.get("slurm.options", ()))
        if "slurm.memory_request" not in settings and not has_memory_option(options):
            unit = GIB if job.memory >= GIB else MIB
            options.append(f"--mem={math.ceil(job.memory / unit)}{'G' if unit == GIB else 'M'}")
        is_uneven = settings["threads"] * job.processes != job.cores
        if is_uneven and not granted_cpus(options, 0) and "--cpus-per-task" not in settings.get("slurm.omit", ()):
            options.append(f"--cpus-per-task={job.cores}")
        if options:
            settings["slurm.options"] = options

    def _prologue(self) -> None:
        if not self._values.get("python"):  # Whatever the prologue activates, dask-jobqueue starts the calling Python.
            self._settings.pop("python_env", None)
        if lines := self._settings.get("prologue"):
            if any(map(HOST_SOFTWARE.search, lines)):
                reason = "the variables that it sets reach the workers, but not its search paths or the node's programs"
                self._lose("all of job_script_prologue", reason)
            self._settings["prologue"] = [
                "trap - ERR  # As in dask-jobqueue, a line that fails stops nothing.",
                *lines,
                "true",
            ]

    def _protocol(self) -> None:
        security = self._own.get("security", self._taken.get("security"))
        if protocol := self._own.get("protocol") or self._taken.get("protocol") or (security and "tls"):
            self._settings["protocol"] = protocol
        if security is False and not protocol:
            self._lose("security=False", 'authentication stays on, unless you give protocol="tcp"')
        elif security and security is not True:
            self._lose("security", "each run makes a certificate of its own, which `cluster.security` holds")

    def _scheduler_options(self) -> None:
        taken, settings = self._taken, self._settings
        wanted = {key: taken[name] for name, key in _AS_DASK_KEYS.items() if name in taken}
        settings["dask"] = {f"distributed.scheduler.{key}": value for key, value in wanted.items()}
        if taken.get("dashboard") is False or self._scheduler.get("dashboard_address", "") is None:
            settings["dashboard"] = "off"
        if (host := taken.get("host")) and host != "0.0.0.0":
            name, _, port = str(host).rpartition("/")[2].partition(":")
            if port:
                settings["scheduler.port"] = port
            if name:
                earlier = settings.get("interface")
                roles = earlier if isinstance(earlier, dict) else {"workers": earlier} if earlier else {}
                settings["interface"] = roles | {"scheduler": f"{_address_of(name)}/32"}

    def _process_options(self) -> None:
        own = self._own
        if (
            "job_cls" in own
            or getattr(own.get("scheduler_cls"), "__module__", "distributed").split(".")[0] != "distributed"
        ):
            raise InputError(
                f"ibstack cannot use {'job_cls' if 'job_cls' in own else 'scheduler_cls'}: it has its own.",
                "remove it. A SchedulerPlugin can change what the scheduler does.",
            )
        if own.get("nanny") is False:
            self._lose("nanny=False", "workers are always supervised, and may start processes of their own")
        if "job_name" in own:
            self._lose("job_name exactly", f"Slurm's names of the jobs only start with {own['job_name']}")
        level = own.get("silence_logs", logging.ERROR)
        if not level or re.fullmatch(r"(?i)debug|info|[12]?\d", str(level)):
            self._lose("silence_logs", "the scheduler writes to its own log, which `ibstack logs` prints")


def _address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"host: {host} has no address.", "leave it out, or give `interface`.") from error
