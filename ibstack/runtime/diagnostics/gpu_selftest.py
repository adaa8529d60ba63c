"""The CUDA image's %test, and what its manifest says of dask-cuda. Neither needs a GPU."""

import sys
from collections.abc import Iterator
from importlib import import_module

from ibstack.core.manifest import own_manifest
from ibstack.runtime.diagnostics.selftest import report
from ibstack.runtime.gpu.devices import image_cuda
from ibstack.runtime.startup import ucx_library

# What dask-cuda, distributed and distributed-ucxx import only when a run gets that far, by the path that needs it.
_IMPORTS = {
    "start": "cuda.core cuda.bindings.driver pynvml dask_cuda.cli dask_cuda.initialize rmm rmm.allocators.cupy cupy",
    "serialise": "numba.cuda cupyx.cusparse cupyx.scipy.sparse distributed.protocol.cupy distributed.protocol.numba "
    "distributed.protocol.rmm",
    "spill": "dask_cuda.device_host_file dask_cuda.get_device_memory_objects",
    "shuffle": "pyarrow distributed.shuffle._arrow dask.array.cupy_entry_point",
    "report": "distributed.diagnostics.nvml distributed.diagnostics.rmm",
}
_OF_UCX = "ucxx distributed_ucxx.ucxx"
# CuPy and numba look for these as they compile or first call them.
_LIBRARIES = ("nvrtc", "nvJitLink", "nvvm", "cublas", "cufft", "curand", "cusolver", "cusparse")


def _missing_modules(imports: dict[str, str]) -> Iterator[str]:
    for path, modules in imports.items():
        for module in modules.split():
            try:
                import_module(module)
            except Exception as error:
                yield f"to {path}, a worker needs {module}, which does not import: {error!r}"


def _missing_serialisers() -> Iterator[str]:
    import cupy
    import rmm
    from dask.sizeof import sizeof
    from distributed import protocol

    for kind in (cupy.ndarray, rmm.DeviceBuffer):
        registries = (
            protocol.cuda_serialize,
            protocol.cuda_deserialize,
            protocol.dask_serialize,
            protocol.dask_deserialize,
        )
        for registry in (*registries, sizeof):
            try:
                registry.dispatch(kind)
            except Exception as error:
                yield f"{registry.__name__} cannot take {kind.__module__}.{kind.__name__}: {error!r}"


def _missing_libraries() -> Iterator[str]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for library in _LIBRARIES:
        try:
            load_nvidia_dynamic_lib(library)
        except Exception as error:
            yield f"CUDA's {library} does not load: {error}"


def _kernel_problems() -> Iterator[str]:
    """A first array operation compiles a kernel, against CUDA's headers."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    source = '#include <cuda_fp16.h>\nextern "C" __global__ void twice(__half* x) { x[0] += x[0]; }'
    program = nvrtc.createProgram(source, "twice.cu", (), ())
    try:
        nvrtc.compileProgram(program, ["-arch=sm_80", f"-I{find_nvidia_header_directory('cudart')}"])
    except Exception as error:
        yield f"NVRTC cannot compile a kernel: {error} {nvrtc.getProgramLog(program)}"


def problems() -> Iterator[str]:
    has_ucxx = "ucx" not in own_manifest().unavailable_protocols
    # ucxx comes first, to show that it does not lean on libraries that another has loaded.
    if missing := list(_missing_modules({"send and receive": _OF_UCX * has_ucxx} | _IMPORTS)):
        yield from missing
        return
    yield from (*_missing_serialisers(), *_missing_libraries(), *_kernel_problems())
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
        list(problems()),
        lambda: (
            f"dask-cuda and the serialisers load, a kernel compiles, and UCX has its module for CUDA {image_cuda()}"
        ),
    )


if __name__ == "__main__":
    sys.exit(main())
