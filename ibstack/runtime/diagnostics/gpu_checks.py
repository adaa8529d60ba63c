"""What `doctor` says of a node's GPUs."""

import platform
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, OK, SKIPPED, WARNING, Check, attempt
from ibstack.core.fabric.gpudirect import DMABUF, gpudirect_by
from ibstack.core.fabric.ports import SYSFS
from ibstack.runtime.gpu import devices


def gpu_checks(*, has_rdma: bool, in_job: bool) -> Iterator[Check]:
    try:
        driver = devices.find_driver()
    except IbstackError as error:
        if in_job:
            yield Check("GPU driver", FAILED, error.message, error.hint)
        else:
            hint = "login nodes often have no GPU: check a compute node with `ibstack doctor --job`."
            yield Check("GPU driver", WARNING, error.message, hint)
        yield Check("GPUDirect RDMA", SKIPPED, "it needs the driver")
        return

    def pair() -> str:
        devices.check_driver(driver, devices.image_cuda())
        return f"host: {driver}; image: CUDA {devices.image_cuda()}"

    def models() -> str:
        counts = Counter(gpu.model for gpu in devices.visible_gpus())
        if in_job and not counts:
            raise IbstackError("the job sees no GPU.", "choose a partition with GPUs.")
        return ", ".join(f"{count} x {model}" for model, count in counts.items()) or "none"

    yield (paired := attempt("GPU driver", pair))
    if paired.status == OK:
        yield attempt("GPUs", models)
    yield gpudirect(has_rdma=has_rdma, kernel=platform.release())


def gpudirect(*, has_rdma: bool, kernel: str, sysfs: Path = SYSFS, proc: Path = Path("/proc")) -> Check:
    name = "GPUDirect RDMA"
    if not has_rdma:
        return Check(name, SKIPPED, "not available, because there is no RDMA")
    if way := gpudirect_by(kernel, sysfs, proc):
        return Check(name, OK, f"available through {way}" + (", on GPUs that support it" if way == DMABUF else ""))
    return Check(
        name,
        WARNING,
        "not available, so GPU data goes between nodes through host memory",
        "ask your administrator to load nvidia_peermem, or for the open driver on Linux 5.12 or later.",
    )
