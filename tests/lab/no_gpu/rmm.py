"""Stands in for RMM. It allocates nothing, and keeps the memory resources that it is given."""

import sys
import sysconfig
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace


class CudaMemoryResource:
    pass


class ManagedMemoryResource:
    pass


class CudaAsyncMemoryResource:
    def __init__(self, initial_pool_size, release_threshold):
        self.release_threshold = release_threshold


class PoolMemoryResource:
    def __init__(self, upstream_mr, size):
        if size > 40 * 2**30:
            raise MemoryError("out of GPU memory")
        self.upstream_mr, self.pool_size = upstream_mr, lambda: size


class LimitingResourceAdaptor:
    def __init__(self, upstream_mr, allocation_limit=None):
        self.upstream_mr = upstream_mr


class TrackingResourceAdaptor(LimitingResourceAdaptor):
    pass


_resources = [CudaMemoryResource()]
mr = SimpleNamespace(
    get_current_device_resource=lambda: _resources[-1],
    set_current_device_resource=_resources.append,
    **{name: value for name, value in globals().items() if name.endswith(("Resource", "Adaptor"))},
)


def reinitialize(pool_allocator, managed_memory, initial_pool_size, **_):
    base = ManagedMemoryResource() if managed_memory else CudaMemoryResource()
    _resources.append(PoolMemoryResource(base, initial_pool_size) if pool_allocator else base)


# An older ucxx is linked against the real RMM, which loads without a GPU. Where it is installed, only these two stand in.
if (_real := Path(sysconfig.get_path("purelib"), "rmm/__init__.py")).exists():
    _spec = spec_from_file_location("rmm", _real)
    _rmm = sys.modules["rmm"] = module_from_spec(_spec)
    _spec.loader.exec_module(_rmm)
    _rmm.mr, _rmm.reinitialize = mr, reinitialize
