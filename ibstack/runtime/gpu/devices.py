"""This process's GPUs and their driver, through NVML, which makes no CUDA context."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ibstack.core.errors import IbstackError
from ibstack.core.manifest import own_manifest
from ibstack.core.settings.gpu_options import EXPLICIT_COMMS
from ibstack.core.units import plural

_DEVICE = re.compile(r"\d+|(GPU|MIG)-\S+")


@dataclass(frozen=True)
class Gpu:
    device: str
    """As CUDA_VISIBLE_DEVICES names it: an index or a UUID."""
    model: str
    uuid: str
    bus: str
    """As sysfs names it; empty if the driver does not say."""


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]
    """The newest CUDA that it knows."""

    def __str__(self) -> str:
        return f"driver {self.version} (up to CUDA {self.cuda[0]}.{self.cuda[1]})"


@contextmanager
def _nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise IbstackError("this image has no GPU libraries.", "build one with `ibstack build --cuda`.") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if Path("/proc/driver/nvidia/version").exists() and isinstance(error, pynvml.NVMLError_LibraryNotFound):
            raise IbstackError(
                "the NVIDIA driver's libraries are not in the container.",
                "run Apptainer with --nv; it needs the host's ldconfig to list libnvidia-ml.so.1.",
            ) from None
        raise IbstackError(
            f"there is no working NVIDIA driver ({error}).",
            "choose a partition with GPUs; if this is one, show your administrator `nvidia-smi` on that node.",
        ) from None
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise IbstackError(f"the NVIDIA driver failed: {error}.", "see what `nvidia-smi` says on that node.") from None


def find_driver() -> Driver:
    with _nvml() as nvml:
        major, rest = divmod(nvml.nvmlSystemGetCudaDriverVersion_v2(), 1000)
        return Driver(nvml.nvmlSystemGetDriverVersion(), (major, rest // 10))


def image_cuda() -> int | None:
    """The major version; None outside a CUDA image."""
    found = re.match(r"cuda(\d+)", own_manifest().flavour)
    return int(found[1]) if found else None


def check_driver(driver: Driver, cuda: int | None) -> None:
    """A driver runs every CUDA of its own major version, and older ones."""
    if cuda and driver.cuda[0] < cuda:
        can_rebuild = driver.cuda[0] >= 12
        raise IbstackError(
            f"the image has CUDA {cuda}, which is too new for {driver}.",
            f"build for it: `ibstack build --cuda {driver.cuda[0]}`."
            if can_rebuild
            else "ask your administrator for driver 525 or later.",
        )


def visible_gpus() -> list[Gpu]:
    """Those that Slurm or the user left to this process, in their order. Raises if the image cannot use them."""
    check_driver(find_driver(), image_cuda())
    with _nvml() as nvml:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = list(map(str, range(nvml.nvmlDeviceGetCount()))) if listed is None else listed.split(",")
        gpus = []
        for name in map(str.strip, names):
            # As in CUDA, the list ends at the first entry that is no device, such as -1 or Slurm's NoDevFiles.
            if not _DEVICE.fullmatch(name):
                break
            gpus.append(_describe(nvml, name))
        return gpus


def _handle(nvml: Any, device: str) -> Any:
    try:
        if device.isdigit():
            return nvml.nvmlDeviceGetHandleByIndex(int(device))
        return nvml.nvmlDeviceGetHandleByUUID(device)
    except (nvml.NVMLError_InvalidArgument, nvml.NVMLError_NotFound):
        raise IbstackError(
            f"CUDA_VISIBLE_DEVICES names GPU {device}, which the driver does not have.",
            "compare it with `nvidia-smi -L` in the job; a UUID has to be whole.",
        ) from None


def _describe(nvml: Any, device: str) -> Gpu:
    handle = board = _handle(nvml, device)
    if device.startswith("MIG-"):
        board = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    bus = ""
    with suppress(nvml.NVMLError_NotSupported):
        domain, _, rest = nvml.nvmlDeviceGetPciInfo(board).busId.lower().partition(":")
        bus = f"{int(domain, 16):04x}:{rest}"
    return Gpu(device, nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle), bus)


def memory_of(gpu: Gpu) -> tuple[int | None, int | None]:
    """The bytes used, and the total. A GPU that shares the host's memory reports neither."""
    with suppress(IbstackError), _nvml() as nvml:
        memory = nvml.nvmlDeviceGetMemoryInfo(_handle(nvml, gpu.device))
        return memory.used, memory.total
    return None, None


def offered_options() -> tuple[str, ...]:
    """The options of the installed `dask cuda worker`; none without dask-cuda."""
    if not find_spec("dask_cuda"):
        return ()
    from dask_cuda.cli import worker

    names = [name for option in worker.params for name in (*option.opts, *option.secondary_opts)]
    features = [EXPLICIT_COMMS] if find_spec("dask_cuda.explicit_comms") else []
    return (*(name for name in names if name.startswith("--")), *features)


def claim_gpus(workers: int) -> list[Gpu]:
    """A GPU for each worker. A job that has its node to itself may have been given more."""
    gpus = visible_gpus()
    if len(gpus) < workers:
        raise IbstackError(
            f"the job has {plural(len(gpus), 'GPU')} for {plural(workers, 'worker')}.",
            "ask Slurm for one GPU a worker: check the GPU options in slurm.options and slurm.omit.",
        )
    return gpus[:workers]
