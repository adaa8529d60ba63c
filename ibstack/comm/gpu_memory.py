"""Frames in GPU memory. The driver is called directly, and RMM allocates, so that the process's pool serves."""

import ctypes
import os
from functools import cache
from typing import Any

from ibstack.comm.libucp import UcxError
from ibstack.comm.libucp import address_of as host_address

SERIALIZERS = ("cuda", "dask", "pickle", "error")

is_enabled = False
"""Set once the process has passed its trial."""


def is_on_gpu(frame: Any) -> bool:
    return type(frame) is not bytes and hasattr(frame, "__cuda_array_interface__")


def address_of(frame: Any) -> int:
    return host_address(frame) if type(frame) is memoryview else frame.__cuda_array_interface__["data"][0]


def allocate(size: int) -> Any:
    import rmm

    return rmm.DeviceBuffer(size=size)


def can_be_mapped_whole() -> bool:
    """Whether each GPU's window on the PCI bus, BAR1, spans all of its memory. A slice of a GPU does not say."""
    try:
        import pynvml
    except ImportError:
        return False
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return all(
            pynvml.nvmlDeviceGetBAR1MemoryInfo(gpu).bar1Total >= pynvml.nvmlDeviceGetMemoryInfo(gpu).total
            for gpu in gpus
        ) and not os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    except pynvml.NVMLError:
        return False


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise UcxError(f"CUDA's {function} failed with error {status}")


@cache
def _context() -> ctypes.c_void_p:
    """The CUDA context of the first visible GPU, which is the one that dask-cuda uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def enter_context() -> None:
    """Makes the CUDA context current, as each thread that calls UCX must."""
    _call("cuCtxSetCurrent", _context())


def wait_for_gpu() -> None:
    """UCX knows of no stream, and a task may have used any. This blocks, and so belongs in a thread."""
    enter_context()
    _call("cuCtxSynchronize")
