"""Settings that contradict each other."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ibstack.core.settings.dask_keys import LOGGING_KEYS, dotted
from ibstack.core.settings.gpu_options import INSTEAD_OF_OPTION
from ibstack.core.settings.schema import value_of
from ibstack.core.settings.sections import GpuSettings
from ibstack.core.settings.spec import KEYS, UNAUTHENTICATED, Spec
from ibstack.core.units import format_duration
from ibstack.core.variables import NEVER_PASSED, is_owned

# sbatch options that a run depends on, and what to use in their place.
_RESERVED = {
    ("--array", "-a"): "workers",
    ("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node"): "nodes_per_job",
    ("--time", "-t"): "time",
    ("--output", "-o", "--error", "-e"): "runs_dir",
    ("--job-name", "-J"): "name",
    ("--partition", "-p"): "slurm.partition",
    ("--account", "-A"): "slurm.account",
    ("--qos", "-q"): "slurm.qos",
    ("--constraint", "-C"): "slurm.constraint",
    ("--reservation",): "slurm.reservation",
    ("--dependency", "-d"): "scheduler.options",
    ("--clusters", "-M"): "slurm.cluster",
    ("--wrap", "--wait", "-W", "--test-only"): "",
}
# Sites often charge CPU and GPU nodes to different accounts. Workers already depend on the scheduler.
_FREE_FOR_SCHEDULER = ("slurm.account", "slurm.reservation", "scheduler.options")


class Conflict(NamedTuple):
    keys: tuple[str, ...]
    message: str
    hint: str


def option_name(option: str) -> str:
    return option.partition("=")[0] if option.startswith("--") else option[:2]


def setting_for_option(name: str) -> str | None:
    """The setting to use in place of a reserved sbatch option, or "" if there is none. sbatch takes abbreviations."""
    matches = (
        key
        for names, key in _RESERVED.items()
        if any(n == name or (len(name) > 4 and n.startswith(name)) for n in names)
    )
    return next(matches, None)


def conflicts(spec: Spec) -> Iterator[Conflict]:
    yield from _size_conflicts(spec)
    yield from _slurm_conflicts(spec)
    yield from _no_image_conflicts(spec)
    yield from _transport_conflicts(spec)
    yield from _gpu_conflicts(spec)
    yield from _logging_conflicts(spec)
    yield from _pool_conflicts(spec)


def _pool_conflicts(spec: Spec) -> Iterator[Conflict]:
    """A pool is held to the rules of the run's own workers."""
    for name, pool in spec.pools.items():
        if spec.here:
            yield Conflict(("here", "pools"), "an allocation gets one kind of worker.", "remove one.")
        alone = replace(spec.for_pool(pool), workers=pool.first_size, adapt=pool.adapt, min_workers=None)
        for conflict in (*_size_conflicts(alone), *_slurm_conflicts(alone)):
            yield Conflict(("pools",), f"in pool {name}, {conflict.message}", conflict.hint)


def _no_image_conflicts(spec: Spec) -> Iterator[Conflict]:
    if spec.has_image:
        return
    if spec.trusted_keys:
        message = "only signed images may run, and this run would have no image."
        yield Conflict(("image", "trusted_keys"), message, "name a signed image.")
    if spec.contain:
        yield Conflict(("image", "contain"), "only a container can hide folders.", "name an image, or remove contain.")


def _logging_conflicts(spec: Spec) -> Iterator[Conflict]:
    """Dask would raise as it is imported, in every job."""
    for key, levels in dotted(spec.dask).items():
        if key in LOGGING_KEYS and not (isinstance(levels, dict) and "version" in levels):
            for name, level in (levels if isinstance(levels, dict) else {key: None}).items():
                if not isinstance(logging.getLevelName(level.upper()) if isinstance(level, str) else level, int):
                    hint = "write logging: {distributed.worker: debug}, with debug, info, warning, error or critical."
                    yield Conflict(("dask",), f"{name} has no logging level.", hint)


def _size_conflicts(spec: Spec) -> Iterator[Conflict]:
    if spec.min_workers and not (spec.here or spec.starts_empty) and spec.min_workers > spec.most_workers:
        yield Conflict(
            ("min_workers", "workers"),
            f"min_workers is {spec.min_workers}, but the run has only {spec.most_workers}.",
            "lower min_workers, or raise workers.",
        )
    if spec.adapt and not spec.adapt[0] <= spec.workers <= spec.adapt[1]:
        yield Conflict(
            ("workers", "adapt"),
            f"{spec.workers} workers are outside adapt's range.",
            "leave workers out to start at the minimum, or widen the range.",
        )
    if spec.min_time and spec.min_time > spec.time:
        yield Conflict(("min_time", "time"), "the least time is above the most.", "lower min_time, or raise time.")
    if spec.retire_margin * 2 > (least := spec.min_time or spec.time):
        yield Conflict(
            ("retire_before", "min_time" if spec.min_time else "time"),
            f"workers would retire within the first half of their {format_duration(least)}.",
            "lower retire_before, or raise time.",
        )
    if spec.here and spec.cpu_workers:
        yield Conflict(("here", "cpu_workers"), "an allocation gets one kind of worker.", "remove one.")
    if spec.scheduler.time and spec.scheduler.time < spec.time:
        yield Conflict(
            ("scheduler.time", "time"), "the scheduler would end before its workers.", "raise scheduler.time."
        )


def _slurm_conflicts(spec: Spec) -> Iterator[Conflict]:
    replaced = {f"--{name.strip('-=')}" for name in spec.slurm.omit}  # What ibstack leaves out, the user may give.
    for key in ("slurm.options", "cpu_options", "scheduler.options", "clients.options"):
        section = key.partition(".")[0]
        for name in map(option_name, value_of(spec, key) or ()):
            if key == "slurm.options" and name in replaced:
                continue
            instead = setting_for_option(name)
            if key == "cpu_options" and instead in ("slurm.partition", "slurm.constraint"):
                instead = instead.replace("slurm.", "cpu_")
            elif section in ("scheduler", "clients") and instead:
                own = [f"{role}.{instead.removeprefix('slurm.')}" for role in (section, "scheduler")]
                instead = None if instead in _FREE_FOR_SCHEDULER else next((k for k in own if k in KEYS), instead)
            if instead is not None:
                hint = f"use the {instead} setting." if instead else "remove it."
                yield Conflict((key,), f"ibstack cannot work with {name} as an extra option.", hint)
    for name in spec.slurm.omit:
        if name.strip("-=") in ("array", "job-name", "output"):
            yield Conflict(("slurm.omit",), f"a run cannot do without {name}.", "remove it from the list.")
        if not re.fullmatch(r"[a-z][a-z-]+", name.strip("-=")):
            yield Conflict(
                ("slurm.omit",),
                f"{name!r} is not an option's long name.",
                "write it like --time; in a flag, like --time,--mem.",
            )
    has_own_size = not {"--nodes", "--ntasks", "--ntasks-per-node"}.isdisjoint(map(option_name, spec.slurm.options))
    if {"--cpus-per-task", "--ntasks-per-node", "--mincpus"} <= replaced and not (spec.slurm.exclusive or has_own_size):
        message = "without these options a job has no way to ask for its CPUs."
        yield Conflict(("slurm.omit",), message, "keep one of the three, or set exclusive.")
    if spec.slurm.memory_request == "gpu" and not spec.gpus_per_node:
        yield Conflict(
            ("slurm.memory_request",), "memory by GPU needs GPU workers.", "set gpus_per_node, or ask by node."
        )


def _transport_conflicts(spec: Spec) -> Iterator[Conflict]:
    ucx = spec.ucx
    if not spec.uses_ucx:
        wanted = {"rdma": spec.rdma == "require", "ucx.infiniband": ucx.infiniband, "ucx.nvlink": ucx.nvlink}
        for key in (key for key, on in wanted.items() if on):
            yield Conflict((key, "protocol"), f"protocol {spec.protocol} has no UCX.", "use protocol tls-ucx or ucx.")
    if spec.require_authentication and spec.protocol in UNAUTHENTICATED:
        message = f"protocol {spec.protocol} has no authentication."
        yield Conflict(("protocol", "require_authentication"), message, "use protocol tls-ucx.")
    if (spec.rdma, ucx.infiniband) in (("off", True), ("require", False)):
        yield Conflict(("rdma", "ucx.infiniband"), "one asks for RDMA and the other forbids it.", "remove one.")
    if ucx.rdmacm and not (ucx.infiniband or ucx.tcp is False or spec.rdma == "require"):
        yield Conflict(("ucx.rdmacm",), "rdmacm needs InfiniBand.", "set ucx.infiniband: true.")
    if ucx.tcp is False and (spec.rdma == "off" or ucx.infiniband is False or not spec.uses_ucx):
        yield Conflict(("ucx.tcp",), "with neither TCP nor RDMA, nodes cannot talk.", "allow one of them.")
    if spec.protocol == "ucx" and ucx.tcp is False and not ucx.rdmacm:
        yield Conflict(
            ("ucx.tcp", "protocol"),
            "ucx:// makes its connections over TCP, unless rdmacm makes them.",
            "set ucx.rdmacm: true, or use rdma: require.",
        )
    for name in (name for name in spec.env if name.startswith("UCX_")):
        yield Conflict(("env",), f"{name} would bypass the run's UCX policy.", "move it under ucx.env.")
    for name in (name for name in spec.env if name in ("IBSTACK_RUN", "DASK_SCHEDULER_ADDRESS", "PYTHONHOME")):
        yield Conflict(("env",), f"the run itself decides {name}.", "remove it.")
    for name in (name for name in spec.pass_env if is_owned(name, *NEVER_PASSED) and name.isidentifier()):
        yield Conflict(
            ("pass_env",), f"the shell's {name} would break the container.", "remove it, or set it under env."
        )
    for name in (name for name in ucx.env if not name.startswith(("UCX_", "UCXPY_"))):
        yield Conflict(("ucx.env",), f"{name} is not a UCX variable.", f"write UCX_{name.upper()}, or use env.")


def _gpu_conflicts(spec: Spec) -> Iterator[Conflict]:
    gpu = spec.gpu
    if spec.gpus_per_node and spec.workers_per_node not in (None, spec.gpus_per_node) and not spec.cpu_workers:
        yield Conflict(
            ("workers_per_node", "gpus_per_node"), "there is one worker a GPU.", "leave workers_per_node out."
        )
    if spec.cpu_workers and not spec.gpus_per_node:
        yield Conflict(("cpu_workers",), "cpu_workers run beside GPU workers.", "use workers, or set gpus_per_node.")
    if gpu == GpuSettings():
        return
    for name in map(option_name, gpu.options):
        if (instead := INSTEAD_OF_OPTION.get(name)) is not None:
            hint = f"use the {instead} setting." if instead else "remove it."
            yield Conflict(("gpu.options",), f"ibstack decides {name} itself.", hint)
    pairs = [
        (gpu.rmm_managed_memory and spec.ucx.nvlink, "gpu.rmm_managed_memory", "ucx.nvlink"),
        (gpu.rmm_async and gpu.rmm_managed_memory, "gpu.rmm_async", "gpu.rmm_managed_memory"),
        (gpu.jit_unspill and gpu.log_spilling, "gpu.jit_unspill", "gpu.log_spilling"),
        (gpu.jit_unspill and gpu.enable_cudf_spill, "gpu.jit_unspill", "gpu.enable_cudf_spill"),
    ]
    for clash, first, second in pairs:
        if clash:
            yield Conflict((first, second), "dask-cuda cannot use the two together.", "remove one.")
    needs = [
        (
            gpu.rmm_maximum_pool_size and not (gpu.rmm_pool_size or gpu.rmm_async),
            "gpu.rmm_maximum_pool_size",
            "gpu.rmm_pool_size",
        ),
        (gpu.rmm_release_threshold and not gpu.rmm_async, "gpu.rmm_release_threshold", "gpu.rmm_async"),
    ]
    for lacking, key, needed in needs:
        if lacking:
            yield Conflict((key,), f"it has no meaning without {needed}.", f"set {needed}, or remove it.")
