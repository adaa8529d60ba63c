"""From a number of workers to sbatch command lines. Pure, and used again when a run grows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ibstack.core.settings.conflict_rules import option_name
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.slurm.commands import slurm_command
from ibstack.core.units import MIB, slurm_bytes

# For the agent, squashfuse and slurmstepd, beside the workers' own limits.
NODE_OVERHEAD = 512 * MIB
SCHEDULER_ID = "<scheduler>"
_MEMORY_OPTIONS = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
_CPU_OPTIONS = {"--cpus-per-task", "-c", "--cpus-per-gpu"}
_GPU_OPTIONS = {"--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"}


@dataclass(frozen=True)
class Group:
    """Workers of one kind, and what their jobs ask for."""

    name: str
    workers: int
    workers_per_node: int
    threads: int
    memory_per_worker: int
    nodes_per_job: int
    array_limit: int
    options: tuple[str, ...]
    gres: str = ""
    """gpu or gpu:TYPE, for GPU workers."""
    cpus_per_core: int = 1


@dataclass(frozen=True)
class Array:
    """One job array. Its workers are spread evenly over its nodes."""

    number: int
    group: str
    tasks: int
    nodes_per_task: int
    workers: int
    job_id: str = ""

    @property
    def nodes(self) -> int:
        return self.tasks * self.nodes_per_task

    def workers_on(self, node: int) -> int:
        return self.workers // self.nodes + (node < self.workers % self.nodes)

    def nodes_of(self, task: int) -> range:
        return range(task * self.nodes_per_task, (task + 1) * self.nodes_per_task)

    def workers_of(self, task: int) -> int:
        return sum(map(self.workers_on, self.nodes_of(task)))

    def node_id(self, node: int) -> str:
        return f"{self.number}.{node}"

    def log_name(self, task: int | str) -> str:
        return f"workers-{self.number}-{task}.log"


@dataclass(frozen=True)
class JobRequest:
    """A job, or an array of them, as any back end needs to know it."""

    name: str
    log: str
    """A file in the run's logs, with %a for the task's number."""
    tasks: int
    worker_cpus: int
    """What the workers of each task take. 0 for other roles."""
    script: tuple[str, ...]
    """With its arguments."""
    sbatch: tuple[str, ...]
    """The command that would queue it."""


def split(group: Group, workers: int, first_number: int) -> list[Array]:
    """Exactly `workers` on the fewest nodes, in as few arrays as the site allows."""
    nodes = math.ceil(workers / group.workers_per_node)
    if not nodes:
        return []
    base, extra = divmod(workers, nodes)
    arrays: list[Array] = []
    placed = 0
    while placed < nodes:
        # Slurm gives all tasks of an array the same GPUs, so nodes with one worker more go apart.
        end = extra if group.gres and placed < extra else nodes
        width = min(group.nodes_per_job, end - placed)
        tasks = min((end - placed) // width, max(group.array_limit, 1))
        span = tasks * width
        share = span * base + min(max(extra - placed, 0), span)
        arrays.append(Array(first_number + len(arrays), group.name, tasks, width, share))
        placed += span
    return arrays


def memory_options(how: str, size: int, cpus: int, gpus: int = 0) -> list[str]:
    if how == "none":
        return []
    if how == "cpu":
        return [f"--mem-per-cpu={math.ceil(size / cpus / MIB)}M"]
    if how == "gpu" and gpus:
        return [f"--mem-per-gpu={math.ceil(size / gpus / MIB)}M"]
    return [f"--mem={math.ceil(size / MIB)}M"]


def _last_value(options: Sequence[str], *names: str) -> str:
    values = [
        option.removeprefix(option_name(option)).lstrip("=") for option in options if option_name(option) in names
    ]
    return values[-1] if values else ""


def _last_count(options: Sequence[str], *names: str) -> int:
    value = _last_value(options, *names)
    return int(value) if value.isdecimal() else 0


def avoiding(settings: SlurmSettings, nodes: Sequence[str]) -> SlurmSettings:
    """Adds to the user's own --exclude. One who has named the nodes gets those."""
    if not nodes or _last_value(settings.options, "--nodelist", "-w"):
        return settings
    excluded = ",".join(filter(None, [_last_value(settings.options, "--exclude", "-x"), *nodes]))
    return replace(settings, options=(*settings.options, f"--exclude={excluded}"))


def chdir_option(extra: Sequence[str]) -> str:
    return _last_value(extra, "--chdir", "-D")


def granted_cpus(extra: Sequence[str], cpus: int, gpus: int = 0) -> int:
    """Those of a node's job, which an extra option may change."""
    return _last_count(extra, "--cpus-per-task", "-c") or _last_count(extra, "--cpus-per-gpu") * gpus or cpus


def threads_per_core(extra: Sequence[str]) -> int:
    """0 for all that a core has."""
    return _last_count(extra, "--threads-per-core") or int(_last_value(extra, "--hint") == "nomultithread")


def reserved_cpus(extra: Sequence[str], cpus_per_core: int) -> int:
    return _last_count(extra, "--core-spec", "-S") * cpus_per_core + _last_count(extra, "--thread-spec")


def is_exclusive(settings: SlurmSettings) -> bool:
    return settings.exclusive or "--exclusive" in settings.options


def omitted(settings: SlurmSettings) -> set[str]:
    return {f"--{name.strip('-=')}" for name in settings.omit}


def asks_for_memory(settings: SlurmSettings) -> bool:
    own = memory_options(settings.memory_request, 1, 1, 1)
    return not omitted(settings).issuperset(map(option_name, own))


def size_options(settings: SlurmSettings, nodes: int, cpus: int) -> list[str]:
    """So many CPUs on each node, in the first form that the site allows."""
    left_out = omitted(settings)
    if "--cpus-per-task" not in left_out or _CPU_OPTIONS.intersection(map(option_name, settings.options)):
        spread = ["--ntasks-per-node=1"] if "--nodes" in left_out and nodes > 1 else []
        return [f"--nodes={nodes}", f"--ntasks={nodes}", *spread, f"--cpus-per-task={cpus}"]
    if "--ntasks-per-node" not in left_out:
        return [f"--nodes={nodes}", f"--ntasks={nodes * cpus}", f"--ntasks-per-node={cpus}"]
    return [f"--nodes={nodes}", f"--ntasks={nodes}", f"--mincpus={cpus}"]


def has_memory_option(extra: Sequence[str]) -> bool:
    return not _MEMORY_OPTIONS.isdisjoint(map(option_name, extra))


def granted_memory(extra: Sequence[str], cpus: int, gpus: int) -> int | None:
    """What an extra option gives a node's job. None without one, and for --mem=0, which takes all there is."""
    factors = {"--mem": 1, "--mem-per-cpu": granted_cpus(extra, cpus, gpus), "--mem-per-gpu": gpus}
    sizes = ((slurm_bytes(_last_value(extra, name)) or 0) * factor for name, factor in factors.items())
    return next(filter(None, sizes), None)


def log_option(run_path: Path, pattern: str) -> str:
    return f"--output={str(run_path).replace('%', '%%')}/logs/{pattern}"


def sbatch(settings: SlurmSettings, own: Iterable[str], extra: Sequence[str], script: Iterable[str]) -> list[str]:
    """The whole command. An extra option takes the place of ibstack's own of the same kind."""
    own = list(own)
    if (gpus := _last_value(own, "--gres")) and "gpu" not in (_last_value(extra, "--gres") or "gpu"):
        extra = [*(o for o in extra if option_name(o) != "--gres"), f"--gres={gpus},{_last_value(extra, '--gres')}"]
    dropped = {option_name(option) for option in extra} | omitted(settings)
    for family in (_MEMORY_OPTIONS, _CPU_OPTIONS, _GPU_OPTIONS):
        if family & set(map(option_name, extra)):
            dropped |= family
    # Soft limits would be copied from the submitting shell, and a requeued job would wait two minutes.
    fixed = ["--parsable", "--propagate=NONE", *([] if "--requeue" in own else ["--no-requeue"]), "--export=ALL"]
    options = [option for option in (*fixed, *own) if option_name(option) not in dropped]
    return slurm_command(settings.submit_command, [*options, *extra, *script])


def array_request(
    settings: SlurmSettings, run_path: Path, job_name: str, group: Group, array: Array, after: str = ""
) -> JobRequest:
    most = array.workers_on(0)
    gpus, threads = most if group.gres else 0, most * group.threads
    # Slurm rounds up to whole cores, and would then multiply --mem-per-cpu by more.
    cpus = granted_cpus(settings.options, threads + -threads % group.cpus_per_core, gpus)
    log = array.log_name("%a" if group.array_limit else 0)
    own = [
        f"--job-name={job_name}",
        f"--chdir={run_path}",
        log_option(run_path, log),
        *([f"--array=0-{array.tasks - 1}"] if group.array_limit else []),
        *size_options(settings, array.nodes_per_task, cpus),
        *memory_options(settings.memory_request, most * group.memory_per_worker + NODE_OVERHEAD, cpus, gpus),
        *([f"--gres={group.gres}:{gpus}"] if gpus else []),
        *group.options,
        *([f"--dependency=after:{after}"] if after else []),
    ]
    shape = (array.number, group.name, array.tasks, array.nodes_per_task, array.workers)
    script = (str(run_path / "slurm/workers.sbatch"), str(run_path), *map(str, shape))
    return JobRequest(job_name, log, array.tasks, cpus, script, tuple(sbatch(settings, own, settings.options, script)))
