"""Whether an image can serve a run."""

from collections.abc import Collection

from ibstack.core.errors import InputError, suggest
from ibstack.core.manifest import Manifest
from ibstack.core.settings.gpu_options import EXPLICIT_COMMS, INSTEAD_OF_OPTION
from ibstack.core.settings.sections import GpuSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site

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
    if reason := manifest.unavailable_protocols.get(spec.protocol):
        raise InputError(f"image {spec.image} cannot run protocol {spec.protocol}: {reason}.", "use tls-ucx.")
    if not spec.gpus_per_node or manifest.is_foreign:  # There the trial looks for dask-cuda.
        return
    if not manifest.flavour.startswith("cuda"):
        raise InputError(
            f"image {spec.image} is a CPU image, and GPU workers need dask-cuda.",
            "build one with `ibstack build --cuda`, and use --image cuda.",
        )
    check_options(spec.gpu, manifest.gpu_options, f"the dask-cuda of image {spec.image}")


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
