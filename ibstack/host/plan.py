"""From a Spec and the site's limits to a Plan, or to the reason why there can be none. Pure."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from ibstack.core import jobs
from ibstack.core.errors import InputError, suggest
from ibstack.core.jobs import NODE_OVERHEAD, Array, Group
from ibstack.core.settings.spec import Spec
from ibstack.core.units import GIB, MIB, format_duration, format_size, plural, slurm_time
from ibstack.host.site import NodeShape, Partition, Quota, Site

# Stand in for the site's answer in a dry run without Slurm.
ASSUMED_CPUS = 128
ASSUMED_MEMORY_PER_CPU = 2 * 10**9
_LONGEST_SCHEDULER = 7 * 86400
_LEAST_MEMORY = 128 * MIB


@dataclass(frozen=True)
class Plan:
    spec: Spec
    groups: tuple[Group, ...]
    arrays: tuple[Array, ...]
    scheduler_time: int
    scheduler_options: tuple[str, ...]
    """For the scheduler's job, and for client jobs."""
    notes: tuple[str, ...]

    @property
    def workers(self) -> int:
        return sum(array.workers for array in self.arrays)

    @property
    def nodes(self) -> int:
        return sum(array.nodes for array in self.arrays)


def make_plan(spec: Spec, site: Site) -> Plan:
    wanted = [("cpu", spec.workers, spec.slurm.partition)]
    if spec.gpus_per_node:
        wanted = [("gpu", spec.workers, spec.slurm.partition)]
        wanted += [("cpu", spec.cpu_workers, spec.cpu_partition or spec.slurm.partition)] * bool(spec.cpu_workers)
    planners = [_GroupPlanner(spec, site, *group) for group in wanted]
    time, options = _scheduler_job(spec, site)
    groups = tuple(planner.plan() for planner in planners)
    arrays: list[Array] = []
    for group in groups:
        arrays += jobs.split(group, group.workers, len(arrays))
    notes = tuple(note for planner in planners for note in planner.notes)
    return Plan(spec, groups, tuple(arrays), time, options, notes)


def find_partition(site: Site, names: str | None) -> Partition | None:
    """Of several, the first is planned for."""
    if not site.partitions:
        return None
    for name in names.split(",") if names else ():
        if name not in site.partitions:
            raise InputError(f"there is no partition {name}.", suggest(name, site.partitions, "partitions"))
    default = next((partition for partition in site.partitions.values() if partition.is_default), None)
    partition = site.partitions[names.split(",")[0]] if names else default
    if not partition:
        raise InputError("this cluster has no default partition.", f"give --partition: {', '.join(site.partitions)}.")
    if partition.state in ("DRAIN", "INACTIVE"):
        raise InputError(f"partition {partition.name} takes no jobs: it is {partition.state}.", "choose another.")
    return partition


def _limit(quotas: list[Quota], name: str) -> tuple[int, str] | None:
    return next(((getattr(q, name), q.owner) for q in quotas if getattr(q, name) is not None), None)


def _time_limit(spec: Spec, partition: Partition | None, quotas: list[Quota]) -> tuple[int, str] | None:
    limits = [_limit(quotas, "max_time")]
    # A reservation, like some QOS, may run past the partition's limit.
    exempt = spec.slurm.reservation or any(quota.overrides_partition_time for quota in quotas)
    if partition and partition.max_time and not exempt:
        limits.append((partition.max_time, f"partition {partition.name}"))
    return min(filter(None, limits), default=None)


def _check_time(key: str, seconds: int, limit: tuple[int, str] | None) -> None:
    if limit and seconds > limit[0]:
        raise InputError(
            f"{key} is {format_duration(seconds)}, but {limit[1]} allows {format_duration(limit[0])}.",
            f"lower {key}, or choose another partition. With renew, a run outlasts its worker jobs.",
        )


def _placement(spec: Spec, partition: str | None, qos: str | None, constraint: str | None) -> list[str]:
    slurm = spec.slurm
    values = {"partition": partition, "account": slurm.account, "qos": qos, "constraint": constraint}
    return [f"--{name}={value}" for name, value in (values | {"reservation": slurm.reservation}).items() if value]


def scheduler_memory(spec: Spec) -> int:
    return spec.scheduler.memory or 4 * GIB + 2 * MIB * spec.most_workers


def _scheduler_job(spec: Spec, site: Site) -> tuple[int, tuple[str, ...]]:
    own = spec.scheduler
    name = own.partition or spec.cpu_partition or spec.slurm.partition
    qos = own.qos or spec.slurm.qos
    partition = find_partition(site, name)
    limit = _time_limit(spec, partition, site.quotas(partition, spec.slurm.account, qos))
    if own.time:
        _check_time("scheduler.time", own.time, limit)
    open_ended = spec.renew or spec.adapt
    wish = max(_LONGEST_SCHEDULER, spec.time) if open_ended else spec.time + max(spec.time, 3600)
    time = own.time or min(wish, limit[0] if limit else wish)
    if time < spec.time:
        _check_time("time", spec.time, limit)

    cpus, memory = own.cpus, scheduler_memory(spec)
    if partition and partition.shapes:
        largest = max(partition.shapes, key=lambda shape: (shape.memory, shape.cpus))
        most = partition.max_memory_per_node or largest.memory
        if not own.memory:  # on small nodes, leave room for workers
            cpus, memory = min(cpus, max(largest.cpus // 2, 1)), min(memory, most // 2)
        if memory > most or cpus > max(shape.cpus for shape in partition.shapes):
            raise InputError(
                f"the scheduler's {plural(cpus, 'CPU')} and {format_size(memory)} fit no node of {partition.name}.",
                "lower scheduler.cpus or scheduler.memory, or set scheduler.partition.",
            )
    how = "node" if spec.slurm.memory_request == "gpu" else spec.slurm.memory_request
    options = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", *jobs.memory_options(how, memory, cpus)]
    return time, (*options, f"--time={slurm_time(time)}", *_placement(spec, name, qos, own.constraint))


class _GroupPlanner:
    def __init__(self, spec: Spec, site: Site, name: str, workers: int, partition_names: str | None):
        self.spec, self.site, self.name, self.workers = spec, site, name, workers
        self.partition_names = partition_names
        self.partition = find_partition(site, partition_names)
        self.quotas = site.quotas(self.partition, spec.slurm.account, spec.slurm.qos)
        self.is_gpu = name == "gpu"
        is_first = self.is_gpu or not spec.gpus_per_node
        self.most = spec.adapt[1] if spec.adapt and is_first else workers
        self.notes: list[str] = []
        _check_time("time", spec.time, _time_limit(spec, self.partition, self.quotas))
        self.shapes = self._shapes()

    def plan(self) -> Group:
        spec = self.spec
        memory = spec.memory_per_worker or self._share_of_memory()
        per_node = self._workers_per_node(memory)
        options = [f"--time={slurm_time(spec.time)}"]
        options += _placement(spec, self.partition_names, spec.slurm.qos, spec.slurm.constraint)
        options += ["--exclusive"] * spec.slurm.exclusive
        gres = ":".join(filter(None, ["gpu", spec.gpu.type])) if self.is_gpu else ""
        group = Group(
            self.name,
            self.workers,
            per_node,
            spec.threads,
            memory,
            1,
            self.site.array_limit,
            tuple(options),
            gres,
        )
        self._check_quotas(group)
        self._check_room(group)
        return replace(group, nodes_per_job=self._nodes_per_job(group))

    def _shapes(self) -> list[NodeShape]:
        """The partition's nodes that this group could get, with the partition's own caps applied."""
        partition, constraint = self.partition, self.spec.slurm.constraint or ""
        if not partition or not partition.shapes:
            return []
        shapes = list(partition.shapes)
        if re.fullmatch(r"[\w.-]+(([&,][\w.-]+)*|(\|[\w.-]+)*)", constraint):
            test = any if "|" in constraint else all
            shapes = [s for s in shapes if test(feature in s.features for feature in re.split("[&,|]", constraint))]
            if not shapes:
                features = sorted({f for shape in partition.shapes for f in shape.features} - {"(null)"})
                raise InputError(
                    f"no node of partition {partition.name} has {constraint}.",
                    suggest(constraint, features, "features"),
                )
        return [
            replace(
                shape,
                cpus=min(shape.cpus, partition.max_cpus_per_node or shape.cpus),
                memory=min(shape.memory, partition.max_memory_per_node or shape.memory),
            )
            for shape in shapes
        ]

    def _gpus(self, shape: NodeShape) -> int:
        return sum(count for kind, count in shape.gpus.items() if self.spec.gpu.type in (None, kind))

    def _commonest(self) -> NodeShape:
        return max(self.shapes, key=lambda shape: (self.is_gpu and self._gpus(shape) > 0, shape.count))

    def _share_of_memory(self) -> int:
        threads = self.spec.threads
        if not self.shapes or self._commonest().memory <= NODE_OVERHEAD:
            return ASSUMED_MEMORY_PER_CPU * threads * (8 if self.is_gpu else 1)
        shape = self._commonest()
        sharers = max(self._gpus(shape), 1) if self.is_gpu else max(shape.cpus // threads, 1)
        # Where the scheduler may share the node, its memory has to fit beside a node nearly full of workers.
        spare = NODE_OVERHEAD + (min(scheduler_memory(self.spec), shape.memory // 2) if self._hosts_scheduler() else 0)
        share = (shape.memory - spare) // sharers
        if self.partition and self.partition.max_memory_per_cpu:
            share = min(share, self.partition.max_memory_per_cpu * threads - NODE_OVERHEAD // sharers)
        return max(share // MIB * MIB, _LEAST_MEMORY)

    def _hosts_scheduler(self) -> bool:
        spec = self.spec
        return self.partition == find_partition(
            self.site, spec.scheduler.partition or spec.cpu_partition or spec.slurm.partition
        )

    def _fit(self, shape: NodeShape, memory: int) -> int:
        fits = [shape.cpus // self.spec.threads, *([self._gpus(shape)] if self.is_gpu else [])]
        # Sites that do not schedule memory leave it at 1 MiB.
        if shape.memory > NODE_OVERHEAD:
            fits.append((shape.memory - NODE_OVERHEAD) // memory)
        return min(fits)

    def _workers_per_node(self, memory: int) -> int:
        spec = self.spec
        asked = spec.gpus_per_node if self.is_gpu else spec.workers_per_node
        if not self.shapes:
            if not asked:
                self.notes.append(f"The size of a node is not known; assuming {ASSUMED_CPUS} CPUs.")
            return asked or max(ASSUMED_CPUS // spec.threads, 1)
        best = max(self.shapes, key=lambda shape: self._fit(shape, memory))
        per_node = asked or self._fit(self._commonest(), memory) or self._fit(best, memory) or 1
        needed = math.ceil(self.most / math.ceil(self.most / per_node))
        if needed > self._fit(best, memory):
            raise self._too_big(needed, memory, best)
        return min(per_node, self._fit(best, memory))

    def _too_big(self, workers: int, memory: int, shape: NodeShape) -> InputError:
        where = f"partition {self.partition.name if self.partition else ''}"
        fit = self._fit(shape, memory)
        if self.is_gpu and (most := max(map(self._gpus, self.shapes))) < workers:
            kind = f"{self.spec.gpu.type} GPU" if self.spec.gpu.type else "GPU"
            return InputError(
                f"no node of {where} has {plural(workers, kind)}: the most is {most}.",
                "lower gpus_per_node, or choose a partition with GPUs; `sinfo -o '%R %G'` lists them.",
            )
        return InputError(
            f"{plural(workers, 'worker')} on a node need {plural(workers * self.spec.threads, 'CPU')} and "
            f"{format_size(workers * memory + NODE_OVERHEAD)}, but the nodes of {where} have "
            f"{plural(shape.cpus, 'CPU')} and {format_size(shape.memory)}.",
            f"at most {fit} fit: lower workers_per_node, threads or memory_per_worker."
            if fit
            else "lower threads or memory_per_worker.",
        )

    def _needed(self, group: Group) -> int:
        """The workers that have to run at once for the run to be ready."""
        return min(self.spec.min_workers or group.workers, group.workers)

    def _check_quotas(self, group: Group) -> None:
        workers = self._needed(group)
        demands = {"max_cpus": (workers * group.threads, "CPU"), "max_gpus": (workers * self.is_gpu, "GPU")}
        if self.spec.slurm.exclusive or self.spec.workers_per_node is None:
            demands["max_nodes"] = math.ceil(workers / group.workers_per_node), "node"
        for name, (amount, noun) in demands.items():
            if (limit := _limit(self.quotas, name)) and amount > limit[0]:
                raise InputError(
                    f"the workers need {plural(amount, noun)}, but {limit[1]} allows a user {limit[0]:,} (MaxTRESPU).",
                    "ask for fewer workers, or use another QOS.",
                )

    def _check_room(self, group: Group) -> None:
        if not self.partition or not self.shapes or not group.workers:
            return
        nodes = math.ceil(group.workers / group.workers_per_node)
        most = math.ceil(group.workers / nodes)
        whole = self.spec.slurm.exclusive or self.partition.whole_nodes

        def tasks_on(shape: NodeShape) -> int:
            counts = [self._fit(shape, group.memory_per_worker) // most]
            if shape.memory > NODE_OVERHEAD:
                counts.append(shape.memory // (most * group.memory_per_worker + NODE_OVERHEAD))
            return min(*counts, 1 if whole or self.spec.nodes_per_job not in (None, 1) else nodes)

        def beside_scheduler(shape: NodeShape) -> int:
            rest = shape.memory - min(scheduler_memory(self.spec), shape.memory // 2) * (shape.memory > NODE_OVERHEAD)
            cpus = shape.cpus - min(self.spec.scheduler.cpus, max(shape.cpus // 2, 1))
            return 0 if whole else tasks_on(replace(shape, cpus=cpus, memory=rest))

        room = sum(shape.count * tasks_on(shape) for shape in self.shapes)
        if self._hosts_scheduler() and len(self.shapes) == len(self.partition.shapes):
            room -= min(tasks_on(shape) - beside_scheduler(shape) for shape in self.shapes)
        if room * most < self._needed(group):
            raise InputError(
                f"{plural(group.workers, 'worker')} need {plural(nodes, 'node')} with {most} on each, but beside the "
                f"scheduler partition {self.partition.name} has room for {plural(room, 'such node')}.",
                "ask for fewer workers, or set workers_per_node, min_workers or scheduler.partition.",
            )
        if nodes > 1 and max(map(tasks_on, self.shapes)) > 1:
            self.notes.append(
                "Several worker jobs fit on a node, so Slurm may put them together; --exclusive parts them."
            )

    def _nodes_per_job(self, group: Group) -> int:
        nodes = math.ceil(self.most / group.workers_per_node)
        limits = [(self.site.max_jobs - 1, "the cluster's MaxJobCount")] if self.site.max_jobs else []
        if limit := _limit(self.quotas, "max_submitted"):
            limits.append((limit[0] - 1 - self.site.queued_jobs, f"MaxSubmitJobs of {limit[1]}, {limit[0]},"))
        if limit := _limit(self.quotas, "max_running"):
            limits.append((limit[0] - 1, f"MaxJobs of {limit[1]}, {limit[0]},"))
        allowed, owner = min(limits, default=(nodes, ""))
        least = self.partition.min_nodes if self.partition else 0
        width = self.spec.nodes_per_job or max(math.ceil(nodes / max(allowed, 1)), least, 1)
        if math.ceil(nodes / width) > allowed:
            raise InputError(
                f"the workers need {plural(math.ceil(nodes / width), 'job')}, but {owner} leaves room for {max(allowed, 0)}.",
                "leave nodes_per_job unset, or wait for your other jobs to end.",
            )
        if self.partition and self.partition.max_nodes and min(width, nodes) > self.partition.max_nodes:
            raise InputError(
                f"a job would have {width} nodes, but partition {self.partition.name} allows {self.partition.max_nodes} (MaxNodes).",
                "lower nodes_per_job, or ask for fewer workers.",
            )
        if not self.spec.nodes_per_job and width > max(least, 1):
            self.notes.append(f"Each job has {width} nodes, because {owner} leaves room for {plural(allowed, 'job')}.")
        return width
