"""CUDA in a scheduler or a client of a GPU run. Either may have no GPU."""

import logging
import os
import sys
from importlib import import_module
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.settings.spec import Spec
from ibstack.runtime.gpu import comm, devices

logger = logging.getLogger("ibstack.gpu")
_RMM_ALIGNMENT = 256


def has_gpu(spec: Spec) -> bool:
    """Whether this process is to use a GPU. Only then may its UCX have CUDA transports."""
    if not spec.has_gpus:
        return False
    try:
        devices.find_driver()
    except IbstackError:
        return False
    try:
        return bool(devices.visible_gpus())
    except IbstackError as error:
        logger.warning("This process goes without a GPU: %s", error)
        return False


def initialize(spec: Spec, *, gpu: bool) -> None:
    """What dask_cuda.initialize does, and the small RMM pool. Call it after Network.apply, and before any comm."""
    if not spec.has_gpus:
        return
    import dask.config

    if spec.gpu.explicit_comms:
        import_module("dask_cuda")  # which puts its shuffle in place
        dask.config.set({"explicit-comms": True})
    if not gpu:
        return
    # NVML and Slurm count GPUs by bus, and CUDA by speed unless it is told.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    _match_cudf_spilling(spec)
    from dask_cuda.initialize import initialize as initialize_dask_cuda

    # On ucx://, distributed-ucxx makes the context just before it starts UCX, and warns if there already is one.
    initialize_dask_cuda(create_cuda_context=spec.protocol != "ucx")
    if spec.protocol == "ucx":
        comm.install()
        if (pool := spec.gpu.client_pool_size // _RMM_ALIGNMENT * _RMM_ALIGNMENT) and not _has_own_allocator():
            dask.config.set({"distributed-ucxx.rmm.pool-size": pool})
    if spec.protocol == "tls-ucx":
        from ibstack.comm.gpu_transfer_check import why_not_gpu_memory

        why_not_gpu_memory()


def _has_own_allocator() -> bool:
    import rmm

    return not isinstance(rmm.mr.get_current_device_resource(), rmm.mr.CudaMemoryResource)


def _match_cudf_spilling(spec: Spec) -> None:
    """cuDF serializes its frames in another way when it spills, so both ends have to agree."""
    if spec.gpu.enable_cudf_spill:
        os.environ.update(CUDF_SPILL="on", CUDF_SPILL_STATS=str(spec.gpu.cudf_spill_stats))
        if cudf := sys.modules.get("cudf"):
            cudf.set_option("spill", True)
            cudf.set_option("spill_stats", spec.gpu.cudf_spill_stats)


def make_log_directory(path: Path | None) -> None:
    try:
        if path:
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IbstackError(
            f"cannot make gpu.rmm_log_directory, {path}: {error.strerror}.",
            "choose a folder of yours, or add it to bind.",
        ) from None
