"""Fits a run's jobs to a site, at its start and whenever it grows, or gives the reason why they cannot fit."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypeVar

from ibstack.core.errors import InputError
from ibstack.core.planning import limits
from ibstack.core.planning.node_fit import NodeFit, Share
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.settings.value_types import MAX_WORKERS
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import NODE_OVERHEAD, Array, Group
from ibstack.core.slurm.site import Partition, Quota, Site
from ibstack.core.units import GIB, MIB, format_duration, format_size, plural, slurm_time

Planned = TypeVar("Planned")
_LONGEST_SCHEDULER = 7 * 86400
_LONGEST_SCHEDULER_HERE = 365 * 86400


@dataclass(frozen=True)
class Resources:
    spec: Spec
    """As the site needs it."""
    groups: tuple[Group, ...]
    arrays: tuple[Array, ...]
    scheduler_time: int
    scheduler_options: tuple[str, ...]
    client_options: tuple[str, ...]
    notes: tuple[str, ...]
    room: dict[str, int] = field(default_factory=dict)
    """In an allocation, the CPUs that each host has for workers."""
    core_seconds: int = 0
    """The most that its jobs can hold."""

    @property
    def workers(self) -> int:
        return sum(array.workers for array in self.arrays)

    @property
    def nodes(self) -> int:
        return sum(array.nodes for array in self.arrays)


def _with_fewer_limits(spec: Spec, site: Site) -> Iterator[Site]:
    """What to plan against when a request is over a limit that may not apply, or that is to be left to Slurm."""
    if site.has_filter and not spec.slurm.qos:  # The filter may give the jobs another QOS.
        yield site.without_quotas()
    if not spec.check:
        yield from (site.without_limits(), Site(array_limit=site.array_limit))


def _in_any_partition(spec: Spec, site: Site, plan: Callable[[Site], Planned]) -> Planned:
    """Where jobs name several partitions, the plan is for the first that can take them."""
    named = {name: spec.for_group(name).slurm.partition for name in spec.all_pools()}
    named["scheduler"] = spec.scheduler.partition or spec.cpu_partition or spec.slurm.partition
    named["clients"] = spec.clients.partition or named["scheduler"]
    lists = list(dict.fromkeys(names for names in named.values() if names and "," in names))
    refusals = []
    for choice in product(*(names.split(",") for names in lists)):
        chosen = dict(zip(lists, choice, strict=True))
        try:
            return plan(
                replace(site, choices={role: chosen[names] for role, names in named.items() if names in chosen})
            )
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def plan_resources(spec: Spec, site: Site, client_jobs: int = 0) -> Resources:
    try:
        return _in_any_partition(spec, site, lambda chosen: _plan(spec, chosen, client_jobs))
    except InputError as refusal:
        for looser in _with_fewer_limits(spec, site):
            with suppress(InputError):
                planned = _plan(_with_scheduler_time(spec, site), looser, client_jobs)
                note = f"Left to Slurm: {refusal.message}"
                return replace(
                    planned, spec=replace(planned.spec, scheduler=spec.scheduler), notes=(*planned.notes, note)
                )
        raise


def _with_scheduler_time(spec: Spec, site: Site) -> Spec:
    """Its default must not go over a limit that the workers keep to."""
    try:
        time = _SchedulerJob(spec, site).time()
    except InputError:
        time = spec.scheduler.time or _longest_time(spec)
    return replace(spec, scheduler=replace(spec.scheduler, time=time))


def _longest_time(spec: Spec) -> int:
    return max(pool.time or spec.time for pool in spec.all_pools().values())


def _plan(spec: Spec, site: Site, client_jobs: int) -> Resources:
    notes: list[str] = []
    partition = limits.find_partition(site, spec.slurm.partition, "gpu" if spec.gpus_per_node else "cpu")
    shapes = partition.shapes if partition else ()
    if shapes and all(shape.memory <= NODE_OVERHEAD for shape in shapes) and spec.slurm.memory_request != "none":
        # Sites that do not schedule memory leave it at 1 MiB, and Slurm then rejects any request.
        spec = replace(spec, slurm=replace(spec.slurm, memory_request="none"))
        notes.append("Slurm does not know these nodes' memory, so the jobs ask for none.")
    if client_jobs > max(site.array_limit, 1):
        raise InputError(
            f"{client_jobs} client jobs do not fit an array of {site.array_limit} (MaxArraySize).", "lower --clients."
        )
    scheduler = _SchedulerJob(spec, site)
    wanted = [(name, pool.first_size) for name, pool in spec.all_pools().items()]
    groups: list[Group] = []
    arrays: list[Array] = []
    planners: list[_GroupPlanner] = []
    for name, workers in wanted:
        # A later group needs one job at least.
        other_jobs = client_jobs + len(wanted) - len(groups) + sum(array.tasks for array in arrays)
        try:
            planner = _GroupPlanner(spec, site, scheduler, name, workers)
            groups.append(planner.within_limits(planner.new_group(), planner.most, other_jobs, planners))
        except InputError as refusal:
            if name not in spec.pools:
                raise
            raise InputError(f"pool {name}: {refusal.message}", refusal.hint) from None
        planners.append(planner)
        arrays += jobs.split(groups[-1], workers, len(arrays))
        notes += planner.fit.notes
    time = scheduler.time()

    def lasts(limit: int) -> int:
        return time if spec.renew or spec.adapts else min(limit, time)

    client = _client_job(spec, site) if client_jobs else None
    beside = scheduler.cpus_held() + (client_jobs * client.cpus_held() if client else 0)
    if scheduler.partition and scheduler.cpus_held() > scheduler.share.cpus:
        notes.append(
            f"The scheduler takes a whole node of {scheduler.partition.name}; scheduler.partition can name a shared one."
        )
    at_stake = lasts(_longest_time(spec)) * beside
    at_stake += sum(lasts(p.spec.time) * p.cores(group) for p, group in zip(planners, groups, strict=True))
    options = scheduler.options(time), _client_options(client, time) if client else ()
    return Resources(spec, tuple(groups), tuple(arrays), time, *options, tuple(dict.fromkeys(notes)), {}, at_stake)


def _client_job(spec: Spec, site: Site) -> "_SchedulerJob":
    """A client's job is like the scheduler's, but for what its own section says."""
    own = {name: value for name in ("cpus", "memory", "partition") if (value := getattr(spec.clients, name))}
    return _SchedulerJob(replace(spec, scheduler=replace(spec.scheduler, **own)), site, "clients")


def _client_options(job: "_SchedulerJob", scheduler_time: int) -> tuple[str, ...]:
    limit = limits.time_limit(job.spec, job.partition, job.quotas)
    return job.options(min(scheduler_time, limit.value) if limit else scheduler_time)


def plan_growth(record: RunRecord, site: Site | None, name: str, *, size: int, more: int, held_jobs: int) -> Group:
    """The shape of new jobs for `more` workers of a group that has `size`, while the run holds so many worker jobs.

    A node's share stays as run.json has it, since that is what its agent reads. With no site, all of the shape does.
    """
    pools = {key: replace(pool, adapt=None) for key, pool in record.spec.pools.items()}
    group, spec = record.group(name), replace(record.spec, adapt=None, pools=pools)

    def against(site: Site) -> Group:
        scheduler = _SchedulerJob(spec, site)
        others = [_GroupPlanner(spec, site, scheduler, g.name, g.workers, g) for g in record.groups if g.name != name]
        planner = _GroupPlanner(spec, site, scheduler, name, size + more, group)
        return planner.within_limits(group, more, 1 + record.client_jobs + held_jobs, others)

    try:
        return _in_any_partition(spec, site, against) if site else group
    except InputError:
        for looser in _with_fewer_limits(spec, site or Site()):
            with suppress(InputError):
                return against(looser)
        raise


def _placement(spec: Spec, partition: str | None, qos: str | None, constraint: str | None) -> list[str]:
    slurm = spec.slurm
    values = {"partition": partition, "account": slurm.account, "qos": qos, "constraint": constraint}
    return [f"--{name}={value}" for name, value in (values | {"reservation": slurm.reservation}).items() if value]


def _owners(quotas: list[Quota]) -> list[str]:
    return [quota.owner for quota in quotas]


class _SchedulerJob:
    def __init__(self, spec: Spec, site: Site, section: str = "scheduler"):
        self.spec, self.section = spec, section
        self.partition_names = spec.scheduler.partition or spec.cpu_partition or spec.slurm.partition
        self.qos = spec.scheduler.qos or spec.slurm.qos
        # Some sites reject any job without a constraint, and others mark their InfiniBand nodes with one.
        inherited = spec.slurm.constraint if self.partition_names == spec.slurm.partition else None
        if spec.cpu_constraint and self.partition_names == (cpu := spec.for_pool(spec.cpu_pool()).slurm).partition:
            inherited = cpu.constraint
        self.constraint = spec.scheduler.constraint or inherited
        self._is_a_job = is_a_job = section != "scheduler" or spec.scheduler.where == "job"
        self.partition = limits.find_partition(site, self.partition_names, section) if is_a_job else None
        self.quotas = site.quotas(self.partition, spec.slurm.account, self.qos) if is_a_job else []
        self.share = Share(spec.scheduler.cpus, spec.scheduler.memory or 4 * GIB + 2 * MIB * spec.most_workers)
        if self.partition:
            limits.check_access(site, self.partition, spec.slurm.account, self.qos)
            self._fit_to(self.partition)

    def _fit_to(self, partition: Partition) -> None:
        key, whose = self.section, "the scheduler's" if self.section == "scheduler" else "a client's"
        if partition.min_nodes > 1:
            raise InputError(
                f"{whose} job has 1 node, but partition {partition.name} needs {partition.min_nodes} (MinNodes).",
                f"set {key}.partition.",
            )
        if not (shapes := partition.usable_shapes()):
            return
        cpus, memory = self.share
        largest = max(shapes, key=lambda shape: (shape.memory, shape.cpus))
        most_memory = largest.memory if largest.memory > NODE_OVERHEAD else math.inf
        # On small nodes, the defaults leave room for workers.
        if cpus == Spec().scheduler.cpus:
            cpus = min(cpus, max(largest.cpus // 2, 1))
        if not self.spec.scheduler.memory and memory > most_memory / 2:
            memory = largest.memory // 2
        if memory > most_memory or cpus > max(shape.cpus for shape in shapes):
            raise InputError(
                f"{whose} {plural(cpus, 'CPU')} and {format_size(memory)} fit no node of {partition.name}.",
                f"lower {key}.cpus or {key}.memory, or set {key}.partition.",
            )
        self.share = Share(cpus + -cpus % largest.cpus_per_core, memory)

    def cpus_held(self) -> int:
        if not self._is_a_job:
            return 0
        shapes = self.partition.usable_shapes() if self.partition and self.partition.whole_nodes else []
        return min((shape.cpus for shape in shapes if shape.cpus >= self.share.cpus), default=self.share.cpus)

    def time(self) -> int:
        spec = self.spec
        limit = limits.time_limit(spec, self.partition, self.quotas)
        least = spec.scheduler.time or spec.min_time or spec.time
        limits.check_time(
            "scheduler.time" if spec.scheduler.time else "min_time" if spec.min_time else "time", least, limit
        )
        open_ended = spec.renew or spec.adapts or spec.starts_empty
        time = _longest_time(spec)
        longest = _LONGEST_SCHEDULER if self._is_a_job else _LONGEST_SCHEDULER_HERE
        wish = max(longest, time) if open_ended else time + max(time, 3600)
        return spec.scheduler.time or min(wish, limit.value if limit else wish)

    def options(self, time: int) -> tuple[str, ...]:
        spec, (cpus, memory) = self.spec, self.share
        how = "node" if spec.slurm.memory_request == "gpu" else spec.slurm.memory_request
        return (
            *(*jobs.size_options(spec.slurm, 1, cpus), *jobs.memory_options(how, memory, cpus)),
            f"--time={slurm_time(time)}",
            *_placement(spec, self.partition_names, self.qos, self.constraint),
        )


class _GroupPlanner:
    def __init__(
        self, spec: Spec, site: Site, scheduler: _SchedulerJob, name: str, workers: int, old: Group | None = None
    ):
        self.site, self.scheduler, self.name, self.workers = site, scheduler, name, workers
        pool = spec.all_pools()[name]
        self.is_gpu = bool(pool.gpus_per_node)
        spec = replace(spec.for_pool(pool), gpus_per_node=pool.gpus_per_node)
        self.partition_names = spec.slurm.partition
        self.partition = limits.find_partition(site, self.partition_names, name)
        self.quotas = site.quotas(self.partition, spec.slurm.account, spec.slurm.qos)
        if self.partition:
            limits.check_access(site, self.partition, spec.slurm.account, spec.slurm.qos)
        self.most = pool.adapt[1] if pool.adapt else workers
        # These have to run at once for the run to be ready.
        self.needed = min(spec.min_workers or workers, workers)
        limit = limits.time_limit(spec, self.partition, self.quotas)
        limits.check_time("min_time" if spec.min_time else "time", spec.min_time or spec.time, limit)
        is_cut = limit and spec.time > limit.value
        if self.is_gpu:  # ucx:// and the nanny keep a core busy
            spec = replace(spec, threads=spec.gpu.cpus_per_worker or spec.threads + 1)
        self.spec = spec
        if old:
            spec = replace(spec, workers_per_node=old.workers_per_node, memory_per_worker=old.memory_per_worker)
        same_nodes = (scheduler.partition, scheduler.constraint) == (self.partition, spec.slurm.constraint)
        beside = scheduler.share if same_nodes else None
        # An empty run may grow to any size, so its nodes are planned full.
        self.fit = NodeFit(spec, self.partition, self.most or MAX_WORKERS, beside, is_gpu=self.is_gpu)
        scheduler_limit = limits.time_limit(spec, scheduler.partition, scheduler.quotas)
        if name in spec.pools and scheduler_limit and scheduler_limit.value < spec.time:
            self.fit.notes.append(
                f"The run ends after {format_duration(scheduler_limit.value)}, which {scheduler_limit.owner} allows "
                f"its scheduler, though pool {name} asks for longer. Set scheduler.partition."
            )
        if limit and is_cut:
            self.fit.notes.append(
                f"Worker jobs get at most {format_duration(limit.value)}, which {limit.owner} allows."
            )

    def new_group(self) -> Group:
        spec = self.spec
        placement = _placement(spec, self.partition_names, spec.slurm.qos, spec.slurm.constraint)
        times = [f"--{name}={slurm_time(t)}" for name, t in (("time", spec.time), ("time-min", spec.min_time)) if t]
        exclusive = ["--exclusive"] if spec.slurm.exclusive else []
        return Group(
            name=self.name,
            workers=self.workers,
            workers_per_node=self.fit.workers_per_node,
            threads=spec.threads,
            memory_per_worker=self.fit.memory_per_worker,
            nodes_per_job=1,
            array_limit=self.site.array_limit,
            cpus_per_core=self.fit.cpus_per_core,
            options=(*times, *placement, *exclusive),
            gres=":".join(filter(None, ["gpu", spec.gpu.type])) if self.is_gpu else "",
        )

    def within_limits(self, group: Group, new_workers: int, other_jobs: int, others: "list[_GroupPlanner]") -> Group:
        """With as many nodes in each job as it takes to queue that many workers beside the run's other jobs."""
        asked = self.spec.nodes_per_job
        self._check_total(others)
        limit = limits.job_limit(self.site, self.quotas, other_jobs)
        width = limits.nodes_per_job(group, new_workers, asked, self.partition, limit)
        self.fit.check_room(self.workers, self.needed, width)
        if limit and not asked and math.ceil(new_workers / group.workers_per_node) > limit.value:
            room = plural(limit.value, "job")
            self.fit.notes.append(f"Each job has {width} nodes, because {limit.owner} leaves room for {room}.")
        group = replace(group, nodes_per_job=width)
        for array in jobs.split(group, min(new_workers, self.workers), 0)[:1]:
            demand = self._demand(array.workers_on(0) * array.nodes_per_task, array.nodes_per_task)
            hint = "lower workers_per_node or nodes_per_job, or use another QOS."
            limits.check_resources(self.quotas, ("MaxTRES",), "a worker job needs", demand, hint)
            demand = self._demand(array.workers_on(0), 1)
            limits.check_resources(self.quotas, ("MaxTRESPerNode",), "the workers of a node need", demand, hint)
        return group

    def cores(self, group: Group) -> int:
        arrays = jobs.split(group, self.most, 0)
        return sum(array.nodes * self.fit.cpus_held(array.workers_on(0)) for array in arrays)

    def _demand(self, workers: int, nodes: int) -> dict[str, int]:
        demand = {
            "cpu": nodes * self.fit.cpus_held(math.ceil(workers / nodes)),
            "gres/gpu": workers if self.is_gpu else 0,
            "node": nodes,
        }
        if self.spec.slurm.memory_request != "none":
            demand["mem"] = workers * self.fit.memory_per_worker + nodes * NODE_OVERHEAD
        return demand

    def at_once(self) -> dict[str, int]:
        """What the workers that the run needs hold together."""
        if not self.needed:
            return {}
        # Every node of an array asks for as much as the fullest.
        fullest = math.ceil(self.workers / math.ceil(self.workers / self.fit.workers_per_node))
        nodes = math.ceil(self.needed / fullest)
        return self._demand(nodes * fullest, nodes)

    def _check_total(self, others: "list[_GroupPlanner]") -> None:
        if not (demand := Counter(self.at_once())):
            return
        whole_nodes, sharing = (
            self.fit.takes_whole_nodes,
            [o for o in others if _owners(o.quotas) == _owners(self.quotas)],
        )
        for other in sharing:
            demand.update(other.at_once())
        together = _owners(self.scheduler.quotas) == _owners(self.quotas)
        if together:
            demand["cpu"] += self.scheduler.cpus_held()
            demand["node"] += whole_nodes
            if "mem" in demand:
                demand["mem"] += self.scheduler.share.memory
        if not whole_nodes and (self.spec.workers_per_node or sharing):
            del demand["node"]  # several jobs may share one
        limits.check_resources(
            self.quotas,
            ("MaxTRESPU", "MaxTRESPA", "GrpTRES"),
            "the workers and their scheduler need" if together else "the workers need",
            demand,
            "ask for fewer workers, or use another QOS.",
        )
