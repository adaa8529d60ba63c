"""Whether an image can serve a run."""

import shlex
from collections.abc import Collection
from dataclasses import replace

from ibstack.core.errors import InputError, suggest
from ibstack.core.manifest import Manifest
from ibstack.core.run.files import RUN_FORMAT
from ibstack.core.settings.gpu_options import EXPLICIT_COMMS, INSTEAD_OF_OPTION
from ibstack.core.settings.schema import value_of
from ibstack.core.settings.sections import GpuSettings
from ibstack.core.settings.spec import KEYS, Spec
from ibstack.core.slurm.site import Site

# What the runtime of the first release knows, by section.
_FIRST_KEYS = {
    "": "name image workers workers_per_node threads memory_per_worker time protocol rdma interface "
    "min_workers nodes_per_job gpus_per_node cpu_workers cpu_partition adapt renew retire_before "
    "adapt_wait max_replacements idle_timeout startup_timeout bind contain env prologue scratch runs_dir "
    "preload resources dask dashboard copy_image image_stores trusted_keys",
    "slurm.": "partition account qos constraint reservation exclusive memory_request options omit submit_command "
    "cancel_command queue_command control_command info_command accounting_command",
    "scheduler.": "cpus memory time partition qos constraint options port grace",
    "ucx.": "infiniband shared_memory tcp rdmacm nvlink cuda_copy devices threshold env",
    "gpu.": "type cpus_per_worker rmm_pool_size rmm_maximum_pool_size rmm_managed_memory rmm_async "
    "rmm_release_threshold rmm_log_directory rmm_track_allocations device_memory_limit enable_cudf_spill "
    "cudf_spill_stats log_spilling pre_import worker_class jit_unspill shared_filesystem explicit_comms "
    "client_pool_size options",
}
LAST_RAPIDS_WITH_JIT_UNSPILL = "26.04"
# Setting: what shows that a dask-cuda has it, and what has taken its place.
_DROPPED = {
    "jit_unspill": ("--enable-jit-unspill", "use gpu.enable_cudf_spill or gpu.device_memory_limit"),
    "shared_filesystem": ("--shared-filesystem", "remove it, since only JIT unspilling used it"),
    "explicit_comms": (EXPLICIT_COMMS, "use Dask's own shuffle (dataframe.shuffle.method: tasks or p2p)"),
}


def check_image(spec: Spec, site: Site, manifest: Manifest) -> None:
    if site.architectures and manifest.architecture not in site.architectures:
        raise InputError(
            f"image {spec.image} is for {manifest.architecture}, and the nodes are {' or '.join(site.architectures)}.",
            "build it on a node of that kind, as with `srun ibstack build`, or choose another --partition.",
        )
    if RUN_FORMAT not in manifest.run_formats:
        raise InputError(
            f"image {spec.image} reads run formats {list(manifest.run_formats)}, and this ibstack writes {RUN_FORMAT}.",
            "rebuild it with `ibstack build`, or use the ibstack that built it.",
        )
    unknown = _unknown_settings(spec, manifest)
    if not manifest.setting_keys:
        unknown += ["workers=0"] * spec.starts_empty + ["ucx.nvlink"] * bool(spec.ucx.nvlink and spec.protocol != "ucx")
    if unknown:
        raise InputError(
            f"image {spec.image} was built by an older ibstack, and would ignore {', '.join(unknown)}.",
            f"rebuild it with `ibstack build --from {shlex.quote(spec.image)}`, which keeps its packages; or leave that unset.",
        )
    if reason := manifest.unavailable_protocols.get(spec.protocol):
        raise InputError(f"image {spec.image} cannot run protocol {spec.protocol}: {reason}.", "use tls-ucx.")
    if not spec.gpus_per_node:
        return
    if not manifest.flavour.startswith("cuda"):
        raise InputError(
            f"image {spec.image} is a CPU image, and GPU workers need dask-cuda.",
            "build one with `ibstack build --cuda`, and use --image cuda.",
        )
    check_options(spec.gpu, manifest.gpu_options, f"the dask-cuda of image {spec.image}")


def _unknown_settings(spec: Spec, manifest: Manifest) -> list[str]:
    known = manifest.setting_keys or [section + key for section, keys in _FIRST_KEYS.items() for key in keys.split()]
    spec = replace(spec, dashboard_secret=spec.dashboard_secret or None)  # No image needs telling to have none.
    changed = [key for key in KEYS.values() if value_of(spec, key.path) != key.default]
    return [k.path for k in changed if k.path not in known and not k.host_only and not k.path.startswith("build.")]


def check_options(gpu: GpuSettings, offered: Collection[str], owner: str) -> None:
    for name, (sign, instead) in _DROPPED.items():
        if getattr(gpu, name) != getattr(GpuSettings(), name) and sign not in offered:
            raise InputError(
                f"gpu.{name}: {owner} no longer has this feature.",
                f"{instead}; or go back with `ibstack build --cuda --rapids {LAST_RAPIDS_WITH_JIT_UNSPILL}`.",
            )
    for name in (option.partition("=")[0] for option in gpu.options):
        if name not in offered:
            free = [option for option in offered if option.startswith("--") and option not in INSTEAD_OF_OPTION]
            raise InputError(f"gpu.options: {owner} has no option {name}.", suggest(name, free, "options"))
