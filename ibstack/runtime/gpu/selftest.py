"""The CUDA image's %test, and what its manifest says of dask-cuda. Neither needs a GPU."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from ibstack.core.files import read_json
from ibstack.core.gpu_options import EXPLICIT_COMMS
from ibstack.core.manifest import MANIFEST_FILE
from ibstack.runtime import ucx_library
from ibstack.runtime.gpu.devices import image_cuda
from ibstack.runtime.selftest import report

_PACKAGES = ("cuda.core", "cupy", "dask_cuda.cli", "pynvml", "rmm")


def offered_options() -> tuple[str, ...]:
    """The options of the installed `dask cuda worker`; none without dask-cuda."""
    if not find_spec("dask_cuda"):
        return ()
    from dask_cuda.cli import worker

    names = [name for option in worker.params for name in (*option.opts, *option.secondary_opts)]
    features = [EXPLICIT_COMMS] if find_spec("dask_cuda.explicit_comms") else []
    return (*(name for name in names if name.startswith("--")), *features)


def problems() -> Iterator[str]:
    has_ucxx = "ucx" not in read_json(MANIFEST_FILE).get("unavailable_protocols", {})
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
