"""The CUDA image's %test, and what its manifest says of dask-cuda. Neither needs a GPU."""

import sys
from collections.abc import Iterator
from importlib import import_module

from ibstack.core.manifest import own_manifest
from ibstack.runtime.diagnostics.selftest import report
from ibstack.runtime.gpu.devices import image_cuda
from ibstack.runtime.startup import ucx_library

_PACKAGES = ("cuda.core", "cupy", "dask_cuda.cli", "pynvml", "rmm")


def problems() -> Iterator[str]:
    has_ucxx = "ucx" not in own_manifest().unavailable_protocols
    # It comes first, to show that it does not lean on libraries that another has loaded.
    for package in ("ucxx",) * has_ucxx + _PACKAGES:
        try:
            import_module(package)
        except Exception as error:
            yield f"{package} does not import: {error!r}"
    try:
        ucx_library.load_module("cuda")
    except OSError as error:
        # The driver's libraries come with --nv. Anything else that is missing is the image's fault.
        if not str(error).startswith(("libcuda.so", "libnvidia-ml.so")):
            yield f"UCX's cuda module does not load: {error}"
    hooks = ucx_library.module_folder() / "libucm_cuda.so.0"
    runtime = f"libcudart.so.{image_cuda()}"
    if not hooks.exists() or runtime.encode() not in hooks.read_bytes():
        yield f"UCX is not built for CUDA {image_cuda()}"
    if not (hooks.parent.parent / runtime).exists():
        yield f"UCX cannot find {runtime}"


def main() -> int:
    return report(
        list(problems()), lambda: f"dask-cuda, RMM and CuPy import, and UCX has its module for CUDA {image_cuda()}"
    )


if __name__ == "__main__":
    sys.exit(main())
