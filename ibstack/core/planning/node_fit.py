"""How many workers go on a node of a partition, and with how much memory."""

import math
import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import NODE_OVERHEAD
from ibstack.core.slurm.site import NodeShape, Partition
from ibstack.core.units import MIB, format_size, plural

# Stand in for the site's answer where there is none.
ASSUMED_CPUS = 128
ASSUMED_MEMORY_PER_CPU = 2 * 10**9
_LEAST_MEMORY = 128 * MIB


class Share(NamedTuple):
    """Of a node."""

    cpus: int
    memory: int


def _has_memory(shape: NodeShape) -> bool:
    """Sites that do not schedule memory leave it at 1 MiB."""
    return shape.memory > NODE_OVERHEAD


class NodeFit:
    """For up to `workers`. `scheduler` is what it takes of one of their nodes, if it has to run there."""

    def __init__(self, spec: Spec, partition: Partition | None, workers: int, scheduler: Share | None, *, is_gpu: bool):
        self._spec, self._partition, self._workers = spec, partition, workers
        self._scheduler, self._is_gpu = scheduler, is_gpu
        self._where = f"partition {partition.name}" if partition else ""
        self._shapes = self._eligible_shapes()
        self.notes: list[str] = []
        self.takes_whole_nodes = jobs.is_exclusive(spec.slurm) or bool(partition and partition.whole_nodes)
        self.cpus_per_core = self._commonest().cpus_per_core if self._shapes else 1
        self.memory_per_worker = spec.memory_per_worker or self._share_of_memory()
        self.workers_per_node = self._per_node()
        self._keep_within_granted_cpus()
        self._keep_within_granted_memory()

    def _eligible_shapes(self) -> list[NodeShape]:
        constraint = self._spec.slurm.constraint or ""
        shapes = self._partition.usable_shapes() if self._partition else []
        if shapes and re.fullmatch(r"[\w.-]+(([&,][\w.-]+)*|(\|[\w.-]+)*)", constraint):
            features = sorted({feature for shape in shapes for feature in shape.features} - {"(null)"})
            test = any if "|" in constraint else all
            shapes = [s for s in shapes if test(feature in s.features for feature in re.split("[&,|]", constraint))]
            if not shapes:
                raise InputError(
                    f"no node of {self._where} has {constraint}.", suggest(constraint, features, "features")
                )
        shapes = [self._after_sbatch_options(shape) for shape in shapes]
        if self._spec.slurm.memory_request in ("cpu", "gpu"):  # each one's part is rounded up to a MiB
            shapes = [replace(s, memory=s.memory - s.cpus * MIB) if _has_memory(s) else s for s in shapes]
        return shapes

    def _after_sbatch_options(self, shape: NodeShape) -> NodeShape:
        options, per_core = self._spec.slurm.options, shape.cpus_per_core
        cpus = shape.cpus - jobs.reserved_cpus(options, per_core)
        used = min(jobs.threads_per_core(options) or per_core, per_core)
        return replace(shape, cpus=cpus // per_core * used, cpus_per_core=used)

    def _gpus(self, shape: NodeShape) -> int:
        return sum(count for kind, count in shape.gpus.items() if self._spec.gpu.type in (None, kind))

    def _gpus_for(self, workers: int) -> int:
        return workers if self._is_gpu else 0

    def _commonest(self) -> NodeShape:
        def merit(shape: NodeShape) -> tuple[bool, bool, int]:
            return self._is_gpu and self._gpus(shape) > 0, shape.cpus >= self._spec.threads, shape.count

        return max(self._shapes, key=merit)

    def _hidden_shape(self) -> NodeShape:
        """It sizes the defaults, and is no ground for a refusal."""
        partition, gpus = self._partition, {self._spec.gpu.type or "": self._spec.gpus_per_node or 0}
        cpus, memory = (partition.mean_cpus, partition.mean_memory) if partition else (0, 0)
        return NodeShape(1, cpus or ASSUMED_CPUS, memory - cpus * MIB, gpus)

    def _share_of_memory(self) -> int:
        threads = self._spec.threads
        shape = self._commonest() if self._shapes else self._hidden_shape()
        if not _has_memory(shape):
            return ASSUMED_MEMORY_PER_CPU * threads * (4 if self._is_gpu else 1)
        sharers = max(self._gpus(shape), 1) if self._is_gpu else max(shape.cpus // threads, 1)
        # The scheduler's memory has to fit beside a node nearly full of workers.
        spare = NODE_OVERHEAD + (min(self._scheduler.memory, shape.memory // 2) if self._scheduler else 0)
        return max((shape.memory - spare) // sharers // MIB * MIB, _LEAST_MEMORY)

    def _fit(self, shape: NodeShape) -> int:
        fits = [shape.cpus // self._spec.threads, *([self._gpus(shape)] if self._is_gpu else [])]
        if _has_memory(shape):
            # A user who gives both the limits and the job's memory has left the room that they want.
            slurm = self._spec.slurm
            is_users = jobs.has_memory_option(slurm.options) or not jobs.asks_for_memory(slurm)
            is_given = self._spec.memory_per_worker and is_users
            fits.append((shape.memory - (0 if is_given else NODE_OVERHEAD)) // self.memory_per_worker)
        return min(fits)

    def _most_on_a_node(self, per_node: int, workers: int) -> int:
        """Workers are spread evenly over the fewest nodes."""
        return math.ceil(workers / math.ceil(workers / per_node))

    def _per_node(self) -> int:
        spec = self._spec
        asked = spec.gpus_per_node if self._is_gpu else spec.workers_per_node
        if not self._shapes:
            shape = self._hidden_shape()
            if not asked:
                self.notes.append(f"The size of a node is not known; assuming {shape.cpus} CPUs.")
            return asked or max(self._fit(shape), 1)
        best = max(self._shapes, key=self._fit)
        per_node = asked or self._fit(self._commonest()) or self._fit(best) or 1
        if (fullest := self._most_on_a_node(per_node, self._workers)) > self._fit(best):
            raise self._too_big(fullest, best)
        return min(per_node, self._fit(best))

    def _too_big(self, workers: int, shape: NodeShape) -> InputError:
        spec, fit = self._spec, self._fit(shape)
        if self._is_gpu and (most := max(map(self._gpus, self._shapes))) < workers:
            kind = f"{spec.gpu.type} GPU" if spec.gpu.type else "GPU"
            types = sorted({name for shape in self._shapes for name in shape.gpus if name})
            return InputError(
                f"no node of {self._where} has {plural(workers, kind)}: the most is {most}.",
                suggest(spec.gpu.type, types, "types")
                if spec.gpu.type and types and not most
                else "lower gpus_per_node, or choose a partition with GPUs; `sinfo -o '%R %G'` lists them.",
            )
        return InputError(
            f"a node with {plural(workers, 'worker')} needs {plural(workers * spec.threads, 'CPU')} and "
            f"{format_size(workers * self.memory_per_worker + NODE_OVERHEAD)}, but those of {self._where} offer "
            f"{plural(shape.cpus, 'CPU')}" + (f" and {format_size(shape.memory)}." if _has_memory(shape) else "."),
            f"at most {fit} fit: lower workers_per_node."
            if fit
            else "lower threads or memory_per_worker, or choose a partition with larger nodes.",
        )

    def _keep_within_granted_cpus(self) -> None:
        spec, fullest = self._spec, self._most_on_a_node(self.workers_per_node, self._workers)
        granted = jobs.granted_cpus(spec.slurm.options, fullest * spec.threads, self._gpus_for(fullest))
        if granted >= fullest * spec.threads or self.takes_whole_nodes:
            return
        if spec.workers_per_node or self._is_gpu or granted < spec.threads:
            self.notes.append(
                f"slurm.options gives {plural(granted, 'CPU')} to {plural(fullest * spec.threads, 'thread')}."
            )
        else:
            self.workers_per_node = granted // spec.threads

    def _memory_options(self) -> tuple[str, ...]:
        """The user's; or for a job that asks for none, the site's default in the form of one."""
        spec, partition = self._spec, self._partition
        if jobs.has_memory_option(spec.slurm.options) or jobs.asks_for_memory(spec.slurm) or not partition:
            return spec.slurm.options
        defaults = {"--mem-per-cpu": partition.default_memory_per_cpu, "--mem": partition.default_memory_per_node}
        implied = [f"{name}={size // MIB}" for name, size in defaults.items() if size and not spec.memory_per_worker]
        return spec.slurm.options if self.takes_whole_nodes else (*spec.slurm.options, *implied)

    def _keep_within_granted_memory(self) -> None:
        """A memory option in slurm.options replaces ibstack's own, and still has to cover the workers' limits."""
        spec, options = self._spec, self._memory_options()
        fullest = self._most_on_a_node(self.workers_per_node, self._workers)

        def granted(workers: int) -> int | None:
            return jobs.granted_memory(options, workers * spec.threads, self._gpus_for(workers))

        if not (total := granted(fullest)):
            return
        if total == granted(1) and not (spec.workers_per_node or self._is_gpu):  # the same for any number of workers
            room = (total - NODE_OVERHEAD) // (spec.memory_per_worker or _LEAST_MEMORY)
            fullest = self._most_on_a_node(max(min(fullest, room), 1), self._workers)
        self.workers_per_node = fullest  # or a run that grows could put more on a node
        if options != spec.slurm.options:
            self.notes.append(f"With no memory option, Slurm's default gives a node's job {format_size(total)}.")
        if not spec.memory_per_worker:
            self.memory_per_worker = max((total - NODE_OVERHEAD) // fullest // MIB * MIB, _LEAST_MEMORY)
        if fullest * self.memory_per_worker > total:
            raise InputError(
                f"slurm.options asks for {format_size(total)} a node, but the limits of its {plural(fullest, 'worker')} "
                f"come to {format_size(fullest * self.memory_per_worker)}.",
                "remove the memory option, and choose its form with slurm.memory_request; or lower memory_per_worker.",
            )

    def cpus_held(self, workers: int) -> int:
        """By a node's job."""
        if self.takes_whole_nodes:
            return (self._commonest() if self._shapes else self._hidden_shape()).cpus
        threads = workers * self._spec.threads
        return jobs.granted_cpus(
            self._spec.slurm.options, threads + -threads % self.cpus_per_core, self._gpus_for(workers)
        )

    def check_room(self, workers: int, needed: int, nodes_per_job: int) -> None:
        """Whether `needed` of these workers could run at once if the partition were empty."""
        if not self._partition or not self._shapes or not workers:
            return
        nodes, fullest = (
            math.ceil(workers / self.workers_per_node),
            self._most_on_a_node(self.workers_per_node, workers),
        )
        if min(nodes_per_job, nodes) > (present := sum(shape.count for shape in self._shapes)):
            raise InputError(
                f"a job would have {min(nodes_per_job, nodes)} nodes, but {self._where} has {present}.",
                "lower nodes_per_job, or ask for fewer workers.",
            )
        room = cache(lambda fullest: self._room(fullest, nodes))
        if room(fullest) * fullest < needed:
            # Fewer workers are spread otherwise, and may then fit more nodes.
            fitting = (
                (count, self._most_on_a_node(self.workers_per_node, count)) for count in range(needed - 1, 0, -1)
            )
            most = next((count for count, each in fitting if room(each) * each >= count), 0)
            raise InputError(
                f"{plural(workers, 'worker')} need {plural(nodes, 'node')} with {fullest} on each, but {self._where} has "
                f"room for {plural(room(fullest), 'such node')}{' beside the scheduler' if self._scheduler else ''}.",
                f"ask for at most {most:,}, or set min_workers to begin with those that fit."
                if room(fullest) and most
                else "lower workers_per_node, or set scheduler.partition.",
            )
        if nodes > nodes_per_job and max(self._jobs_that_fit(shape, fullest, nodes) for shape in self._shapes) > 1:
            self.notes.append(
                "Several worker jobs fit on a node, so Slurm may put them together; --exclusive parts them."
            )

    def _room(self, workers: int, jobs_in_all: int) -> int:
        """How many nodes' jobs of this many workers the empty partition holds beside the scheduler."""
        alone = [self._jobs_that_fit(shape, workers, jobs_in_all) for shape in self._shapes]
        beside = [self._jobs_that_fit(shape, workers, jobs_in_all, self._scheduler) for shape in self._shapes]
        lost = min(before - after for before, after in zip(alone, beside, strict=True))
        return sum(shape.count * count for shape, count in zip(self._shapes, alone, strict=True)) - lost

    def _jobs_that_fit(self, shape: NodeShape, workers: int, jobs_in_all: int, taken: Share | None = None) -> int:
        if self.takes_whole_nodes and taken:
            return 0
        slurm, taken = self._spec.slurm, taken or Share(0, 0)
        counts = [
            (shape.cpus - taken.cpus) // (workers * self._spec.threads),
            1 if self.takes_whole_nodes else jobs_in_all,
        ]
        counts += [self._gpus(shape) // workers] if self._is_gpu else []
        # Other memory is not ibstack's to count.
        if _has_memory(shape) and slurm.memory_request != "none" and not jobs.granted_memory(slurm.options, 1, 1):
            counts.append((shape.memory - taken.memory) // (workers * self.memory_per_worker + NODE_OVERHEAD))
        return max(min(counts), 0)
