"""What to ask for next time, only where the figures carry it. Pure."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ibstack.core.run.files import Ending, RunRecord, RunState
from ibstack.core.run.history import SPARE_SECONDS, SWEEP_BATCH, SWEEP_INPUT, Death, History, PoolHistory
from ibstack.core.run.reasons import SCHEDULER_LOST_HINT
from ibstack.core.slurm.jobs import NODE_OVERHEAD, Group, is_exclusive
from ibstack.core.slurm.site import Site
from ibstack.core.units import GIB, MIB, exact_size, format_duration, format_size, plural

_LEAST_SECONDS, _LEAST_SATURATED_SECONDS, _SATURATED_FROM = 60, 20, 0.4
_SPILLED_SHARE, _UNUSED_BELOW, _SCHEDULER_FULL = 0.1, 0.25, 0.9
_LEAST_BYTES, _LEAST_IDLE_CORES = 256 * MIB, 4
# Of the cost of a pool's jobs.
_LEAST_SAVING = 0.25
_IDLE_BELOW = 0.25
# Dask spills from 60% of a worker's memory on.
_ROOM_FOR_DATA = 0.5
# A worker is stopped at its limit, so the need is unknown. The run that succeeds then shows it.
_TRIAL_FACTOR = 4


@dataclass(frozen=True)
class Advice:
    text: str
    setting: str
    options: tuple[str, ...] = ()
    """The words that follow it, after `--like RUN`. None if no option is enough."""
    pool: str | None = None


def pools_of(record: RunRecord, history: History) -> list[tuple[Group, PoolHistory]]:
    if history.pools or len(record.groups) > 1:
        return [(group, history.pools[group.name]) for group in record.groups if group.name in history.pools]
    # A stored run may have only its totals.
    totals = {
        name: getattr(history, name) for name in ("most_workers", "peak_worker_memory", "bytes_spilled", "death_count")
    }
    return [(record.groups[0], PoolHistory(**totals))]


def advise(
    record: RunRecord,
    history: History,
    state: RunState | None,
    working_seconds: float,
    ending: Ending | None = None,
    site: Site | None = None,
) -> Iterator[Advice]:
    yield from _on_ending(ending, history)
    is_saturated = history.saturated_seconds >= max(_SATURATED_FROM * working_seconds, _LEAST_SATURATED_SECONDS)
    has_worked = bool(history.task_count or history.busy_thread_seconds or history.failed_task_count)
    for group, used in pools_of(record, history):
        pool = _Pool(record, history, group, used, site)
        yield from (on_memory := list(pool.on_memory()))
        if on_cores := pool.on_whole_nodes():
            yield on_cores
        # What a run that died of memory would have used is not known.
        elif has_worked and not is_saturated and working_seconds >= _LEAST_SECONDS and not pool.memory_deaths:
            yield from pool.on_idle_workers(working_seconds, sets_memory=not on_memory)
    if is_saturated:
        yield _on_saturation(record, history, working_seconds)
    elif not has_worked and history.thread_seconds and working_seconds >= _LEAST_SECONDS:
        evidence = f"Workers had no task in {format_duration(working_seconds)}."
        yield Advice(f"{evidence} `ibstack run` ends with its script; or lower --idle-timeout.", "idle_timeout")
    if (most := history.scheduler_memory) and history.peak_scheduler_memory > _SCHEDULER_FULL * most:
        evidence = f"The scheduler used {format_size(history.peak_scheduler_memory)} of its {format_size(most)}."
        more = ("--set", f"scheduler.memory={_round_size(2 * history.peak_scheduler_memory)}")
        yield Advice(f"{evidence} Give it {shlex.join(more)}.", "scheduler.memory", more)
    yield from _on_rdma(record, history, state)
    if slow := history.slow_node:
        evidence = (
            f"Node {slow.node} took {slow.factor:g} times as long as the others over {plural(slow.tasks, 'task')}."
        )
        without = ("--set", f"slurm.options=--exclude={slow.node}")
        yield Advice(f"{evidence} Leave it out: {shlex.join(without)}.", "slurm.options", without)


def _round_size(size: float) -> str:
    step = GIB if size > 2 * GIB else 256 * MIB
    return exact_size(math.ceil(size / step) * step)


def _suspects(deaths: Sequence[Death]) -> list[str]:
    """Each task once. A sweep tries an input in ever smaller batches, which are one case."""
    calls = list({death.task: death.call or death.task for death in deaths if death.task}.values())
    inputs = list(dict.fromkeys(call for call in calls if call.startswith(SWEEP_INPUT)))
    if not inputs:
        return calls
    return inputs + [call for call in calls if not call.startswith((SWEEP_INPUT, SWEEP_BATCH))]


def _on_ending(ending: Ending | None, history: History) -> Iterator[Advice]:
    if ending and ending.hint == SCHEDULER_LOST_HINT:
        yield Advice(f"The scheduler was lost. {SCHEDULER_LOST_HINT}", "scheduler.partition")
    elif ending and ending.reason_code == "time-limit" and history.unfinished_task_count:
        evidence = f"The time limit left {plural(history.unfinished_task_count, 'task')} unfinished."
        yield Advice(
            f"{evidence} Raise --time; or, for a script that keeps its results, use `run --retries N`.", "time"
        )


def _on_saturation(record: RunRecord, history: History, working_seconds: float) -> Advice:
    computing = sum(kind.seconds for kind in history.task_kinds)
    text = (
        f"The scheduler had no pause for {format_duration(history.saturated_seconds)} of {format_duration(working_seconds)}, "
        f"with {plural(history.task_count, 'task')} of {computing / (history.task_count or 1) * 1000:,.1f} ms each. "
        "Use larger chunks, or ibstack.sweep in place of client.map."
    )
    enough = max(math.ceil(2 * computing / history.saturated_seconds / record.groups[0].threads), 1)
    if len(record.groups) > 1 or not history.pools or enough >= history.most_workers:
        return Advice(text, "workers")
    fewer = _Pool(record, history, *pools_of(record, history)[0], None).size_options(enough)
    return Advice(f"{text} As it is, {shlex.join(fewer)} would keep up.", "workers", fewer)


class _Pool:
    def __init__(self, record: RunRecord, history: History, group: Group, used: PoolHistory, site: Site | None):
        self._record, self._history, self._group, self._used, self._site = record, history, group, used, site
        self._spec, self._limit = record.spec.for_group(group.name), group.memory_per_worker
        self._is_first, self._is_named = group is record.groups[0], group.name in record.spec.pools
        self._adapt = record.spec.all_pools()[group.name].adapt
        self.memory_deaths = [d for d in history.deaths if d.is_of_memory and d.pool in (group.name, None)]

    def _advice(self, text: str, setting: str, options: Sequence[str] = ()) -> Advice:
        if len(self._record.groups) > 1:
            text = f"In pool {self._group.name}, {text}"
        return Advice(text[0].upper() + text[1:], setting, tuple(options), self._group.name)

    def _option(self, key: str, value: object) -> tuple[str, ...]:
        if self._is_named:
            return "--pools", f"{self._group.name}.{key}={value}"
        if key == "exclusive":
            return ("--no-exclusive",)
        if key == "workers" and not self._is_first:
            key = "cpu_workers"
        return f"--{key.replace('_', '-')}", str(value)

    def size_options(self, workers: int) -> tuple[str, ...]:
        if self._adapt:
            return self._option("adapt", f"{min(self._adapt[0], workers)}:{workers}")
        total = self._record.spec.most_workers - self._group.workers + workers
        at_least = ("--min-workers", str(total)) if (self._record.spec.min_workers or 0) > total else ()
        return *self._option("workers", workers), *at_least

    def _memory_option(self, size: float) -> tuple[str, ...]:
        return self._option("memory_per_worker", _round_size(size))

    def _most_memory(self) -> float:
        """That one worker could have in its partition."""
        names = (self._spec.slurm.partition or "").split(",")
        known = self._site.partitions.values() if self._site else ()
        partitions = [p for p in known if p.name in names or (names == [""] and p.is_default)]
        largest = max((shape.memory for partition in partitions for shape in partition.usable_shapes()), default=0)
        return (largest - NODE_OVERHEAD) // GIB * GIB if largest > 2 * GIB else math.inf

    def on_memory(self) -> Iterator[Advice]:
        limit, used, peak = self._limit, self._used, self._used.peak_worker_memory
        if self.memory_deaths:
            yield self._on_deaths(self.memory_deaths)
        elif used.bytes_spilled > max(_SPILLED_SHARE * limit * used.most_workers, _LEAST_BYTES):
            needed = max(2 * limit, used.peak_data / (used.most_workers or 1) / _ROOM_FOR_DATA + limit / 2)
            more = self._memory_option(size) if (size := min(needed, self._most_memory())) > limit else ()
            evidence = f"workers of {format_size(limit)} spilled {format_size(used.bytes_spilled)} to disk."
            remedy = f"Hold less at a time, or use {shlex.join(more) or 'more workers'}."
            yield self._advice(f"{evidence} {remedy}", "memory_per_worker", more)
        # The default is the CPUs' share of the node, which costs nothing more.
        elif (
            self._spec.memory_per_worker
            and limit >= 2 * GIB
            and self._history.task_count
            and 0 < peak < _UNUSED_BELOW * limit
        ):
            less = self._memory_option(max(2 * peak, 512 * MIB))
            evidence = f"no worker used more than {format_size(peak)} of its {format_size(limit)}."
            yield self._advice(f"{evidence} Jobs may start sooner with {shlex.join(less)}.", "memory_per_worker", less)

    def _on_deaths(self, deaths: Sequence[Death]) -> Advice:
        tasks = _suspects(deaths)
        evidence = f"memory ran out {plural(len(deaths), 'time')}, at {format_size(self._limit)} a worker"
        if tasks:
            evidence += f", in {tasks[0]}"
            evidence += f" and {plural(len(tasks) - 1, 'other task')}" if len(tasks) > 1 else ""
        evidence += ". How much is needed is unknown, since the workers were stopped at their limit."
        size = min(_TRIAL_FACTOR * self._limit, self._most_memory())
        if size <= self._limit:
            remedy = "The partition has no larger node: use smaller chunks, or a pool on another partition."
            return self._advice(f"{evidence} {remedy}", "memory_per_worker")
        more, finished = self._memory_option(size), self._history.task_count
        can_have_pool = not (self._is_named or self._group.gres or self._spec.here or "big" in self._spec.pools)
        if tasks and all(task.startswith((SWEEP_INPUT, SWEEP_BATCH)) for task in tasks):
            remedy = f"Try {shlex.join(more)}. With `keep`, the sweep then computes only the inputs that failed."
        elif can_have_pool and all(death.task for death in deaths) and finished >= 3 * len(tasks):
            pool = ("--pools", "big.workers=1", "--pools", f"big.memory_per_worker={_round_size(size)}")
            remedy = (
                f"The other tasks fitted, so a pool for the large ones would do: try {shlex.join(pool)}, "
                'and submit those with resources={"big": 1}. '
                f"To leave the script as it is, try {shlex.join(more)}."
            )
        else:
            remedy = f"Use smaller chunks, or try {shlex.join(more)}."
        return self._advice(f"{evidence} {remedy}", "memory_per_worker", more)

    def _cores_at_work(self) -> int:
        """A task may start threads or programs of its own."""
        used = self._used
        return math.ceil(used.core_seconds_used / (used.core_seconds_held or 1) * used.most_cores)

    def on_whole_nodes(self) -> Advice | None:
        used, group = self._used, self._group
        needed = max(used.most_workers * group.threads, self._cores_at_work())
        idle = used.most_cores - needed
        if not used.most_workers or group.gres or idle < max(_LEAST_IDLE_CORES, used.most_cores / 2):
            return None
        if idle <= used.most_nodes * group.cpus_per_core:  # Slurm hands out whole cores.
            return None
        evidence = (
            f"the jobs held {plural(used.most_cores, 'core')} for {plural(used.most_workers, 'worker')}, "
            f"and {idle:,} were idle."
        )
        filling = f"{shlex.join(self.size_options(used.most_cores // group.threads))} would use them."
        if self._spec.slurm.exclusive and needed == used.most_workers * group.threads:
            shared = self._option("exclusive", "false")
            return self._advice(f"{evidence} {shlex.join(shared)} gives them up, and {filling}", "exclusive", shared)
        if is_exclusive(self._spec.slurm):
            return self._advice(f"{evidence} Ask for them only if tasks use them: {filling}", "exclusive")
        why = "Slurm gave whole nodes, or the cores that go with the memory"
        return self._advice(f"{evidence} {why}. If the memory allows it, {filling}", "workers")

    def on_idle_workers(self, seconds: float, *, sets_memory: bool) -> Iterator[Advice]:
        """Of a smaller pool and one that follows the load, whichever saves more."""
        used = self._used
        busy = used.busy_thread_seconds / (used.thread_seconds or 1)
        if not used.most_cores or not used.most_workers or busy >= _IDLE_BELOW:
            return
        shapes = self._smaller_shapes()
        saving, workers, threads = max(((self._saving(*shape, seconds), *shape) for shape in shapes), default=(0, 0, 0))
        can_adapt = not (self._adapt or self._spec.here) and (self._is_first or self._is_named)
        by_adapting = used.core_seconds_spare if can_adapt else 0
        if max(saving, by_adapting) < _LEAST_SAVING * used.core_seconds_held:
            return
        evidence = f"threads had a task for {busy:.0%} of {format_duration(seconds)}"
        if by_adapting > saving:
            options = (*self._option("adapt", f"0:{used.most_workers}"), "--adapt-wait", f"{SPARE_SECONDS}s")
            text = f"{evidence}, and whole jobs had none for long. Follow the load: {shlex.join(options)}."
            yield self._advice(text, "adapt", options)
            return
        options = self.size_options(workers) if workers < used.most_workers else ()
        if threads < self._group.threads:
            options += self._option("threads", threads)
            # By default, fewer threads bring less memory.
            needed = max(2 * used.peak_worker_memory, used.peak_data / workers / _ROOM_FOR_DATA)
            if (
                sets_memory
                and not self._spec.memory_per_worker
                and needed > self._limit * threads / self._group.threads
            ):
                options += self._memory_option(min(needed, self._limit))
        at_once = f"with at most {plural(max(used.most_tasks, 1), 'task')} at once"
        yield self._advice(f"{evidence}, {at_once}. Ask for less: {shlex.join(options)}.", "workers", options)

    def _smaller_shapes(self) -> Iterator[tuple[int, int]]:
        """Workers and their threads: enough for the busiest moment, and for twice the mean load."""
        used, group = self._used, self._group
        mean = used.busy_thread_seconds / (used.thread_seconds or 1) * used.most_workers * group.threads
        for_data = math.ceil(used.peak_data / (_ROOM_FOR_DATA * self._limit))
        has_own_threads = not group.gres and (self._is_first or self._is_named)
        for load in (used.most_tasks, math.ceil(2 * mean)):
            wanted = max(load, self._cores_at_work() if has_own_threads else 0, 1)
            workers = min(max(math.ceil(wanted / group.threads), for_data), used.most_workers)
            threads = min(math.ceil(wanted / workers), group.threads) if has_own_threads else group.threads
            if (workers, threads) != (used.most_workers, group.threads):
                yield workers, threads

    def _saving(self, workers: int, threads: int, seconds: float) -> float:
        """In core-seconds, at least: with too few threads for the busiest moment, the whole run may take longer."""
        used, group = self._used, self._group
        cores = math.ceil(workers * threads / group.cpus_per_core) * group.cpus_per_core
        if used.most_cores > used.most_workers * group.threads + used.most_nodes * group.cpus_per_core:
            cores = math.ceil(workers / group.workers_per_node) * used.most_cores // used.most_nodes
        longer = 0 if workers * threads >= used.most_tasks else used.busy_thread_seconds / (workers * threads)
        others = max(self._history.core_seconds_held - used.core_seconds_held, 0) / seconds
        mean_cores = min(used.core_seconds_held / seconds, used.most_cores)
        return (mean_cores - cores) * seconds - (cores + others) * longer


def _on_rdma(record: RunRecord, history: History, state: RunState | None) -> Iterator[Advice]:
    spec, over_tcp, over_rdma = record.spec, history.bytes_moved["tcp"], history.bytes_moved["rdma"]
    # Heartbeats and tasks' messages are meant to go over TCP.
    messages = 1024 * (history.thread_seconds + 2 * history.task_count)
    if over_tcp - messages < max(_LEAST_BYTES, over_rdma):
        return
    evidence = f"{format_size(over_tcp)} went between nodes over TCP, and {format_size(over_rdma)} by RDMA"
    if not spec.uses_ucx:
        yield Advice(
            f"{evidence}: protocol {spec.protocol} has none. Try --protocol tls-ucx.",
            "protocol",
            ("--protocol", "tls-ucx"),
        )
    elif spec.rdma == "off" or spec.ucx.infiniband is False:
        yield Advice(f"{evidence}: it was switched off. Try --rdma auto.", "rdma", ("--rdma", "auto"))
    elif without := sorted({node.host for node in state.nodes if not node.rdma_devices} if state else ()):
        why = f"{plural(len(without), 'node')}, such as {without[0]}, had no active port"
        yield Advice(f"{evidence}: {why}. Choose nodes with InfiniBand, and insist with --rdma require.", "rdma")
    else:
        why = "its pieces were small, or its peer had no RDMA"
        lower = ("--set", "ucx.threshold=16KiB")
        yield Advice(f"{evidence}: {why}. Use larger chunks, or {shlex.join(lower)}.", "ucx.threshold", lower)
