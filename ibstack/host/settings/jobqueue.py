"""Turns a dask-jobqueue configuration file into ibstack's settings, with dask-jobqueue's meaning of each value."""

import math
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings import value_types
from ibstack.core.settings.conflict_rules import option_name, setting_for_option
from ibstack.core.settings.spec import KEYS, NO_IMAGE, SETTINGS_FORMAT, Spec
from ibstack.core.slurm.jobs import NODE_OVERHEAD
from ibstack.core.units import (
    exact_size,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
    plural,
    slurm_seconds,
)
from ibstack.host.environments.location import activated_environment, is_environment, loads_node_software
from ibstack.host.settings import layers, yaml_file

_OTHER_SCHEDULERS = ("htcondor", "local", "lsf", "moab", "oar", "pbs", "sge")
DASK_WORKER = "distributed.cli.dask_worker"
OLD_NAMES = {
    "project": "account",
    "extra": "worker_extra_args",
    "job_extra": "job_extra_directives",
    "env_extra": "job_script_prologue",
    "header_skip": "job_directives_skip",
}
_SAME_MEANING = {
    "queue": "slurm.partition",
    "account": "slurm.account",
    "interface": "interface",
    "local_directory": "scratch",
    "log_directory": "runs_dir",
}
# Why a key has no counterpart, and the packaged default, which deserves no remark.
_NO_COUNTERPART = {
    "name": ("each run has a name of its own; --name chooses it", "dask-worker"),
    "shebang": ("job scripts are always bash", "#!/usr/bin/env bash"),
    "worker_command": ("ibstack starts the workers itself; for GPUs set gpus_per_node", DASK_WORKER),
    "shared_temp_directory": ("a run keeps its certificate in its own directory", ""),
    "job_script_epilogue": ("there is no epilogue; the scratch folder is removed for you", ""),
}
_SCHEDULER_OPTIONS = ("contact_address", "dashboard_address", "idle_timeout", "interface")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_SET_BY_PROTOCOL = ("tls", "require_encryption", "default_scheme", "ucx")


def convert_file(path: Path, section: str | None = None) -> tuple[str, list[str]]:
    """The text of an ibstack.yaml, and remarks for the user: first of all, what was not carried over."""
    content = yaml_file.load(path, sets=True)
    sections = content.pop("jobqueue", None)
    name = _choose_section(path, sections if isinstance(sections, dict) else {}, section)
    conversion = Conversion(sections[name], has_packaged_defaults=name == "slurm")
    conversion.convert()
    conversion.dask_configuration(content)
    if "image" not in conversion.settings and loads_node_software("\n".join(conversion.settings.get("prologue", ()))):
        conversion.settings["image"] = NO_IMAGE
        conversion.notes.append("image is none, because the prologue sets up software that an image would hide.")
    for other in sections:
        if other != name and other not in _OTHER_SCHEDULERS:
            conversion.drop(f"jobqueue.{other}", f"only {name} was read; --section {other} reads that one")
    layers.check(conversion.settings, str(path))

    lost = [f"  {line}" for line in conversion.lost]
    lost = ["Not carried over:", *lost] if lost else []
    header = [f"Converted from the dask-jobqueue section {name!r}. `ibstack config --all` lists every setting.", *lost]
    values = layers.nested({"format": SETTINGS_FORMAT} | conversion.settings)
    text = "".join(f"# {' '.join(line.splitlines())}\n" for line in header)
    text += yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=1000)
    return text, lost + [f"Note: {note}" for note in conversion.notes]


def _choose_section(path: Path, sections: dict[str, Any], wanted: str | None) -> str:
    names = [name for name, body in sections.items() if isinstance(body, dict)]
    if wanted:
        if wanted not in names:
            raise InputError(f"{path} has no section jobqueue.{wanted}.", suggest(wanted, names, "sections"))
        return wanted
    names = [name for name in names if name not in _OTHER_SCHEDULERS]
    sized = [name for name in names if sections[name].get("cores")] or names
    if not sized:
        raise InputError(
            f"{path} has no settings for Slurm under `jobqueue:`.",
            "if your script passes them to SLURMCluster, run `ibstack init`; docs/how-to/migration.md maps each argument.",
        )
    if len(sized) > 1 and "slurm" not in sized:
        raise InputError(f"{path} has several sections: {', '.join(sized)}.", "choose one with --section NAME.")
    return "slurm" if "slurm" in sized else sized[0]


def dask_bytes(text: str) -> int:
    """As dask.utils.parse_bytes: a bare G is decimal, and a bare number is bytes."""
    size = text.replace(" ", "")
    return parse_size(f"{size}B" if re.fullmatch(r"(?i).*[\d.][kmgtp]?", size) else size)


def dask_seconds(text: str) -> int:
    return parse_duration(f"{text}s" if re.fullmatch(r"[\d.]+", text) else text)


def default_processes(cores: int) -> int:
    """Dask's choice: about the square root."""
    if cores <= 4:
        return cores
    return next(count for count in range(math.isqrt(cores - 1) + 1, cores + 1) if cores % count == 0)


@contextmanager
def reading_of(written: str) -> Iterator[None]:
    """Has errors name the key, and its place in a file."""
    try:
        yield
    except InputError as error:
        place = getattr(written, "place", "")
        raise InputError(f"{place}: {written}: {error.message}".removeprefix(": "), error.hint) from None


class Conversion:
    def __init__(self, section: dict[str, Any], *, has_packaged_defaults: bool):
        self.settings: dict[str, Any] = {}
        self.lost: list[str] = []
        self.notes: list[str] = []
        self._given = {layers.normal(key): (key, value) for key, value in section.items() if value}
        for old, new in OLD_NAMES.items():
            if entry := self._given.pop(old, None):
                if new in self._given:
                    self.drop(entry[0], f"{self._given[new][0]} is set too, and wins as it does in dask-jobqueue")
                self._given.setdefault(new, entry)
        if has_packaged_defaults:
            self._given.setdefault("walltime", ("walltime", "00:30:00"))

    def convert(self) -> None:
        self._take("job_directives_skip", self._skipped_directives)
        self._workers()
        for name, key in _SAME_MEANING.items():
            self._take(name, lambda value, key=key: self._set(key, value))  # type: ignore[misc]
        self._take("walltime", self._walltime)
        self._take("death_timeout", self._death_timeout)
        self._take(
            "job_cpu", lambda value: self._add("slurm.options", f"--cpus-per-task={value_types.count().read(value)}")
        )
        self._take("job_mem", lambda value: self._add("slurm.options", f"--mem={value_types.WORD.read(value)}"))
        self._take("job_extra_directives", self._directives)
        self._take("python", self._python)
        self._take("job_script_prologue", self._prologue)
        self._take("worker_extra_args", self._worker_arguments)
        self._take("scheduler_options", self._scheduler_options)
        for name, (written, value) in self._given.items():
            reason, default = _NO_COUNTERPART.get(name, ("SLURMCluster does not read this key from a file", ""))
            is_bash = name == "shebang" and re.fullmatch(r"#!\S*(/env +|/)bash\s*", str(value))
            if value != default and not is_bash:
                self.drop(written, reason)

    def dask_configuration(self, content: dict[str, Any]) -> None:
        if content.pop("labextension", None):
            self.drop(
                "labextension", "start runs with `ibstack submit`; `ibstack exec --install-kernel` serves Jupyter"
            )
        values = value_types.FREE_FORM.read({key: value for key, value in content.items() if value})
        distributed = values.get("distributed")
        comm = distributed.get("comm") if isinstance(distributed, dict) else None
        if isinstance(comm, dict):
            for key in [key for key in comm if layers.normal(key) in _SET_BY_PROTOCOL]:
                del comm[key]
                self.drop(f"distributed.comm.{key}", "the protocol setting decides this")
        if values:
            self.settings["dask"] = values | self.settings.get("dask", {})

    def configure_dask(self, key: str, value: Any) -> None:
        self.settings.setdefault("dask", {})[key] = value

    def drop(self, what: str, reason: str) -> None:
        self.lost.append(f"{what}: {reason}.")

    def _take(self, name: str, read: Callable[[Any], Any]) -> Any:
        if name not in self._given:
            return None
        written, value = self._given.pop(name)
        with reading_of(written):
            return read(value)

    def _set(self, key: str, value: Any) -> None:
        KEYS[key].kind.read(value)
        self.settings[key] = str(value) if isinstance(value, str) else value

    def _add(self, key: str, item: str) -> None:
        self._set(key, [*self.settings.get(key, ()), str(item)])

    def _workers(self) -> None:
        cores = self._take("cores", value_types.count().read)
        processes = self._take("processes", value_types.count().read)
        if cores and not processes:
            processes = default_processes(cores)
        if processes:
            self.settings |= {"workers": processes, "workers_per_node": processes}
            self.notes.append(
                f"workers is one job's worth. For scale(jobs=10), submit with --workers {10 * processes}."
            )
        if cores:
            self.settings["threads"] = max(cores // processes, 1)
        else:
            self.notes.append("the file gives no cores, so each worker has one thread; set threads for more.")
        if not processes and "memory" in self._given:
            self.drop(
                self._given.pop("memory")[0], "it is a whole job's, and the file does not say for how many workers"
            )

        def share(raw: Any) -> None:
            each = exact_size(dask_bytes(value_types.WORD.read(raw)) // processes)
            with reading_of(f"for each of {processes} processes") if processes > 1 else nullcontext():
                self._set("memory_per_worker", each)
            self.notes.append(
                f"each job asks for {format_size(NODE_OVERHEAD)} beside its workers' memory. "
                "If memory was a whole node's, leave memory_per_worker out."
            )

        self._take("memory", share)

    def _walltime(self, raw: Any) -> None:
        text = value_types.WORD.read(raw)
        seconds = slurm_seconds(text)
        if not seconds:
            if text.lower() not in ("0", "-1", "infinite", "unlimited"):
                raise InputError(f"{text!r} is not a time that sbatch reads.", "write it like '12:00:00'.")
            self.drop("walltime", "a run needs a time limit; set time, and renew to go past it")
            return
        # Without quotes, YAML makes a number of 10:00, which dask-jobqueue hands to sbatch as minutes.
        if getattr(raw, "plain", False) and re.fullmatch(r"[1-9]\d*(:[0-5]?\d){1,2}", text):
            asked = seconds * 60
            seconds = asked if text.count(":") == 1 else seconds
            self.notes.append(
                f"walltime {text} has no quotes, so dask-jobqueue asked Slurm for {format_duration(asked)}. "
                f"time is {format_duration(seconds)}."
            )
        self._set("time", format_duration(math.ceil(seconds / 60) * 60))

    def _death_timeout(self, raw: Any) -> None:
        seconds = dask_seconds(value_types.WORD.read(raw))
        if seconds >= Spec.startup_timeout:
            self._set("startup_timeout", format_duration(seconds))
        else:
            self.drop(
                "death-timeout", f"startup_timeout keeps its longer default, {format_duration(Spec.startup_timeout)}"
            )

    def _skipped_directives(self, raw: Any) -> None:
        """dask-jobqueue leaves out each line of its own header that holds one of these texts."""
        values = {name: value for name, (_, value) in self._given.items()}
        cpus = values.get("job_cpu") or values.get("cores", "")
        lines = [
            (f"-p {values.get('queue', '')}", "queue", None),
            (f"-A {values.get('account', '')}", "account", None),
            ("-n 1", "", "--ntasks"),
            (f"--cpus-per-task={cpus}", "job_cpu", "--cpus-per-task"),
            (f"--mem={values.get('job_mem', '')}", "job_mem", "--mem"),
            (f"-t {values.get('walltime', '')}", "walltime", "--time"),
        ]
        for word in value_types.PATHS.read(raw):
            dropped = [(key, option) for line, key, option in lines if word in f"#SBATCH {line}"]
            for key, option in dropped:
                self._given.pop(key, None)
                if option == "--mem":
                    self._set("slurm.memory_request", "none")
                elif option:
                    self._add("slurm.omit", option)
            if not dropped:
                self.drop(f"the skipped directive {word}", "slurm.omit drops sbatch options by their long names")

    def _directives(self, raw: Any) -> None:
        for option in value_types.OPTIONS.read(raw):
            name = option_name(option)
            value, key = option.removeprefix(name).removeprefix("="), setting_for_option(name)
            if key == "time":
                self._walltime(value)
                if "--time" in self.settings.get("slurm.omit", ()):
                    self.settings["slurm.omit"].remove("--time")
            elif key and key.startswith("slurm."):
                self._set(key, value)
            elif key == "nodes_per_job" and value == "1":
                continue
            elif key is not None:
                self.drop(f"the directive {option}", f"see the {key} setting" if key else "ibstack cannot work with it")
            elif option == "--exclusive":
                self._set("slurm.exclusive", True)
            else:
                self._add("slurm.options", option)
                if "gpu" in option:
                    self.notes.append(f"{option} gives CPU workers a GPU. For dask-cuda's workers, set gpus_per_node.")

    def _prologue(self, raw: Any) -> None:
        lines = value_types.SCRIPT.read(raw).splitlines()
        if name := activated_environment("\n".join(lines)):
            name = self.settings.setdefault("python_env", name)  # The python key says what really ran.
            self.notes.append(f"python_env runs the workers on {name}, so the prologue need not activate it.")
            lines = [line for line in lines if not activated_environment(line) or re.search("[;&]", line)]
        if lines:
            self._set("prologue", lines)

    def _python(self, raw: Any) -> None:
        *wrapper, program = value_types.COMMAND.read(raw) or [""]
        is_python = _PYTHON.fullmatch(program)
        if is_python and wrapper and Path(wrapper[0]).name in ("apptainer", "singularity") and "exec" in wrapper[:-1]:
            self._container(wrapper[wrapper.index("exec") + 1 : -1])
            self._set("image", wrapper[-1])
            self._set("python_env", program)
            return
        if is_python and "/" in program:
            prefix = Path(program).parent.parent
            stands_alone = Path(program).exists() and not is_environment(prefix)
            self._set("python_env", program if stands_alone else str(prefix))
            if wrapper:
                self.drop(f"`{' '.join(wrapper)}` in python", "ibstack starts that Python itself, once in each job")
        else:
            self.drop("python", "give the full path of a Python, or `apptainer exec IMAGE python`")

    def _container(self, words: list[str]) -> None:
        for option in value_types.OPTIONS.read(shlex.join(words)):
            name = option_name(option)
            value = option.removeprefix(name).removeprefix("=")
            if name in ("-B", "--bind"):
                for folder in value.split(","):
                    self._add("bind", folder)
            elif option in ("-c", "--contain", "-C", "--containall"):
                self._set("contain", True)
            elif name == "--env":
                self._set(
                    "env", self.settings.get("env", {}) | value_types.ENVIRONMENT.read(re.split(r",(?=\w+=)", value))
                )
            elif name != "--nv":  # A job that has a GPU gets that anyway.
                self.drop(f"{option} in python", "ibstack starts the container itself")

    def _worker_arguments(self, raw: Any) -> None:
        # dask-jobqueue joins the items with spaces, for a shell to split.
        for option in value_types.OPTIONS.read(" ".join(value_types.PATHS.read(raw))):
            name, _, value = option.partition("=")
            if name in ("--interface", "--local-directory"):
                self._set(_SAME_MEANING[layers.normal(name[2:])], value)
            elif name == "--nthreads":
                self._set("threads", value_types.count().read(value))
            elif name == "--memory-limit" and value.lower() in ("0", "none"):
                self.configure_dask("ibstack.memory-limit", 0)
            elif name == "--worker-port":
                self._worker_ports(value)
            elif name == "--preload-nanny":
                earlier = self.settings.get("dask", {}).get("distributed.nanny.preload", [])
                self.configure_dask("distributed.nanny.preload", [*earlier, value])
            elif name == "--memory-limit" and re.fullmatch(r"[\d.]+ ?[a-zA-Z]+", value):
                self._set("memory_per_worker", exact_size(dask_bytes(value)))
            elif name == "--death-timeout":
                self._death_timeout(value)
            elif name == "--preload":
                self._add("preload", value)
            elif name == "--resources":
                self._set("resources", value_types.AMOUNTS.read(value.replace(",", " ").split()))
            elif name.startswith("--lifetime"):
                self.drop(f"the worker option {option}", "workers retire before the time limit; renew replaces them")
            elif name in ("--no-dashboard", "--nanny", "--nanny-port"):  # No nanny takes a port.
                continue
            elif name == "--protocol":
                self.drop(f"the worker option {option}", "the default, tls-ucx, uses RDMA; protocol chooses another")
            else:
                self.drop(f"the worker option {option}", "it has no counterpart")

    def _worker_ports(self, text: str) -> None:
        ends = [value_types.count(0, 65535).read(end) for end in text.split(":", 1)]
        workers = self.settings.get("workers_per_node", 1)
        if ends == [0]:
            return
        if ends[-1] - ends[0] + 1 < workers:
            hint = f"give a range such as {ends[0]}:{ends[0] + 100}, with room for all jobs that may share a node."
            raise InputError(f"--worker-port {text} has too few ports for a job's {plural(workers, 'worker')}.", hint)
        self.configure_dask("ibstack.worker-ports", f"{ends[0]}:{ends[-1]}" if ends[0] < ends[-1] else ends[0])

    def _scheduler_options(self, raw: Any) -> None:
        for written, value in value_types.FREE_FORM.read(raw).items():
            name = layers.normal(written)
            if value is None:
                continue
            if name == "interface":
                workers = {"workers": self.settings["interface"]} if "interface" in self.settings else {}
                self._set("interface", {"scheduler": value} | workers)
            elif name == "contact_address":
                if not re.fullmatch(r"([\w-]+://)?[\w.-]+(:\d{1,5})?", str(value)):
                    raise InputError(f"contact_address {value!r} is no address.", "write it like tcp://login1:8786.")
                self.configure_dask("distributed.scheduler.contact-address", str(value))
            elif name == "port":
                self._set("scheduler.port", value)
            elif name == "idle_timeout":
                self._set("idle_timeout", format_duration(dask_seconds(str(value))))
            elif name == "dashboard_address":
                host, _, port = str(value).rpartition("/")[2].rpartition(":")
                self._set("dashboard", f"{host}:{value_types.count(0, 65535).read(port)}")
                self._set("dashboard_secret", True)
            else:
                meant = get_close_matches(name, _SCHEDULER_OPTIONS, n=1, cutoff=0.8)
                reason = f"it may be a slip for {meant[0]}" if meant else "ibstack starts the scheduler itself"
                self.drop(f"the scheduler option {written}", reason)
