"""From the `gpu:` settings to the command line of `dask cuda worker`."""

import os
from collections.abc import Mapping
from pathlib import Path

from ibstack.core.settings.sections import GpuSettings
from ibstack.core.settings.spec import Spec

EXPLICIT_COMMS = "explicit-comms"
"""Stands among an image's `gpu_options` if its dask-cuda has that feature, which has no option."""

# Settings that are options of the same name.
_PLAIN = (
    "rmm_pool_size",
    "rmm_maximum_pool_size",
    "rmm_managed_memory",
    "rmm_async",
    "rmm_release_threshold",
    "rmm_log_directory",
    "rmm_track_allocations",
    "device_memory_limit",
    "enable_cudf_spill",
    "cudf_spill_stats",
    "pre_import",
    "worker_class",
)
_SWITCHES = {"infiniband": "infiniband", "nvlink": "nvlink", "rdmacm": "rdmacm", "tcp-over-ucx": "tcp"}

INSTEAD_OF_OPTION = {
    **{f"--{no}{name.replace('_', '-')}": f"gpu.{name}" for name in _PLAIN for no in ("", "no-")},
    **{f"--{verb}-{name}": f"ucx.{key}" for name, key in _SWITCHES.items() for verb in ("enable", "disable")},
    "--disable-cudf-spill": "gpu.enable_cudf_spill",
    **dict.fromkeys(("--enable-jit-unspill", "--disable-jit-unspill"), "gpu.jit_unspill"),
    **dict.fromkeys(("--shared-filesystem", "--no-shared-filesystem"), "gpu.shared_filesystem"),
    **dict.fromkeys(("--host", "--interface", "--listen-address", "--contact-address"), "interface"),
    **dict.fromkeys(("--protocol", "--tls-ca-file", "--tls-cert", "--tls-key"), "protocol"),
    "--nthreads": "threads",
    "--memory-limit": "memory_per_worker",
    "--resources": "resources",
    "--local-directory": "scratch",
    "--preload": "preload",
    "--death-timeout": "startup_timeout",
    **dict.fromkeys(("--name", "--scheduler-file"), ""),
}
"""Options that `gpu.options` may not hold, with the setting that decides them. Through it they would miss their
checks, or be overruled in silence: UCX's variables beat dask-cuda's switches."""


def resources(spec: Spec) -> dict[str, float]:
    """CPU workers beside them have the resource CPU."""
    return {"GPU": 1} | spec.resources


def log_directory(gpu: GpuSettings, workdir: str) -> Path | None:
    return Path(workdir, os.path.expanduser(gpu.rmm_log_directory)) if gpu.rmm_log_directory else None


def setting_options(gpu: GpuSettings, workdir: str) -> list[str]:
    """What is left at its default is left out, so that dask-cuda's own default holds."""
    values = {name: getattr(gpu, name) for name in _PLAIN} | {"rmm_log_directory": log_directory(gpu, workdir)}
    values |= {
        "pre_import": ",".join(gpu.pre_import) or None,
        "cudf_spill_stats": gpu.cudf_spill_stats or None,
        "enable_jit_unspill": gpu.jit_unspill,
        "shared_filesystem": gpu.shared_filesystem is True,
        "no_shared_filesystem": gpu.shared_filesystem is False,
    }
    return [*_options(values), *gpu.options]


def worker_arguments(
    spec: Spec, *, scheduler: str, host: str, node: str, gpus: int, memory: int, directory: Path, workdir: str
) -> list[str]:
    """What follows `dask cuda worker`. TLS comes from Dask's configuration, and UCX's transports from variables."""
    values = {
        "host": host,
        # dask-cuda numbers its workers only if there are several.
        "name": node if gpus > 1 else f"{node}-0",
        "nthreads": spec.threads,
        "memory_limit": memory,
        "resources": " ".join(f"{name}={amount}" for name, amount in resources(spec).items()),
        "local_directory": directory,
        "death_timeout": spec.startup_timeout,
        "no_dashboard": True,
        # The worker's HTTP server starts all the same.
        "dashboard_address": "127.0.0.1:0",
    }
    return [scheduler, *_options(values), *setting_options(spec.gpu, workdir)]


def _options(values: Mapping[str, object]) -> list[str]:
    given = {f"--{name.replace('_', '-')}": v for name, v in values.items() if v is not None and v is not False}
    return [option if value is True else f"{option}={value}" for option, value in given.items()]


def without_cuda(transports: str) -> str:
    """A UCX_TLS for a process with no GPU, in which distributed-ucxx would take any "cuda" as a call for a context."""
    negated = transports.startswith("^")
    kept = [name for name in transports.removeprefix("^").split(",") if not name.startswith(("cuda", "gdr_copy"))]
    return ("^" if negated else "") + ",".join(kept) if kept else "all"
