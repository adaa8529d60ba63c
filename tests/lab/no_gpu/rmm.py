"""Stands in for RMM, whose own copy of the CUDA runtime cannot be led to cuda.c. It only keeps the memory resources.

tests/comm/test_gpu_stand_ins.py holds each name and signature here to the real one's.
"""

import ctypes
import sys
import sysconfig
import weakref
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import numpy


def _call(function, *arguments):
    if status := ctypes.CDLL("libcuda.so.1")[function](*arguments):
        raise MemoryError(f"{function} failed with status {status}")


class DeviceBuffer:
    def __init__(self, *, ptr=0, size=0):
        address = ctypes.c_void_p()
        if size:
            _call("cudaMalloc", ctypes.byref(address), ctypes.c_size_t(size))
            weakref.finalize(self, _call, "cudaFree", address)
        if size and ptr:
            _call("cudaMemcpy", address, ctypes.c_void_p(ptr), ctypes.c_size_t(size))
        self._address, self._size = address.value or 0, size

    ptr = property(lambda self: self._address)
    nbytes = size = property(lambda self: self._size)

    def __len__(self):
        return self.size

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.ptr, False), "shape": (self.size,), "strides": None, "typestr": "|u1", "version": 0}

    @staticmethod
    def to_device(b):
        array = numpy.frombuffer(b, "u1")
        return DeviceBuffer(ptr=array.ctypes.data, size=array.size)

    def copy_to_host(self):
        array = numpy.empty(self.size, "u1")
        _call("cudaMemcpy", ctypes.c_void_p(array.ctypes.data), ctypes.c_void_p(self.ptr), ctypes.c_size_t(self.size))
        return array

    def tobytes(self):
        return self.copy_to_host().tobytes()


class CudaMemoryResource:
    pass


class ManagedMemoryResource:
    pass


class CudaAsyncMemoryResource:
    def __init__(self, initial_pool_size=None, release_threshold=None):
        pass


class _Adaptor:
    upstream_mr = property(lambda self: self._upstream)


class PoolMemoryResource(_Adaptor):
    def __init__(self, upstream_mr, initial_pool_size=None):
        if initial_pool_size > 40 * 2**30:
            raise MemoryError("out of GPU memory")
        self._upstream, self._size = upstream_mr, initial_pool_size

    def pool_size(self):
        return self._size


class LimitingResourceAdaptor(_Adaptor):
    def __init__(self, upstream_mr, allocation_limit):
        self._upstream = upstream_mr


class TrackingResourceAdaptor(_Adaptor):
    def __init__(self, upstream_mr):
        self._upstream = upstream_mr


_resources = [CudaMemoryResource()]
mr = SimpleNamespace(
    get_current_device_resource=lambda: _resources[-1],
    set_current_device_resource=lambda mr: _resources.append(mr),
    **{name: value for name, value in globals().items() if name.endswith(("Resource", "ResourceAdaptor"))},
)


def reinitialize(
    pool_allocator=False,
    managed_memory=False,
    initial_pool_size=None,
    maximum_pool_size=None,
    devices=0,
    logging=False,
    log_file_name=None,
):
    base = ManagedMemoryResource() if managed_memory else CudaMemoryResource()
    _resources.append(PoolMemoryResource(base, initial_pool_size) if pool_allocator else base)


# An older ucxx is linked against the real RMM, which loads without a GPU. Where it is installed, only these stand in.
if (_real := Path(sysconfig.get_path("purelib"), "rmm/__init__.py")).exists():
    _spec = spec_from_file_location("rmm", _real)
    _rmm = sys.modules["rmm"] = module_from_spec(_spec)
    _spec.loader.exec_module(_rmm)
    _rmm.mr, _rmm.reinitialize, _rmm.DeviceBuffer = mr, reinitialize, DeviceBuffer
