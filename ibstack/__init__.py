"""Dask on Slurm over InfiniBand. Exports load on first use, so the command line starts without Dask."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ibstack._version import __version__

if TYPE_CHECKING:
    from ibstack.core.errors import IbstackError, InputError
    from ibstack.deploy.cluster import Cluster
    from ibstack.deploy.slurm_cluster import SLURMCluster
    from ibstack.deploy.slurm_job import SLURMJob
    from ibstack.deploy.slurm_runner import SLURMRunner
    from ibstack.host.runs.status import Status
    from ibstack.local_cuda import local_cuda_cluster
    from ibstack.runtime.client.broadcast import broadcast
    from ibstack.runtime.client.joining import connect
    from ibstack.runtime.sweep.driver import sweep
    from ibstack.runtime.sweep.errors import SweepError

_EXPORTS = {
    "Cluster": "ibstack.deploy.cluster",
    "IbstackError": "ibstack.core.errors",
    "InputError": "ibstack.core.errors",
    "SLURMCluster": "ibstack.deploy.slurm_cluster",
    "SLURMJob": "ibstack.deploy.slurm_job",
    "SLURMRunner": "ibstack.deploy.slurm_runner",
    "Status": "ibstack.host.runs.status",
    "SweepError": "ibstack.runtime.sweep.errors",
    "broadcast": "ibstack.runtime.client.broadcast",
    "connect": "ibstack.runtime.client.joining",
    "local_cuda_cluster": "ibstack.local_cuda",
    "sweep": "ibstack.runtime.sweep.driver",
}
__all__ = [
    "Cluster",
    "IbstackError",
    "InputError",
    "Status",
    "SweepError",
    "__version__",
    "connect",
    "local_cuda_cluster",
]
if find_spec("distributed"):  # `import *` has to work with no Dask too.
    __all__ += ["SLURMCluster", "SLURMJob", "SLURMRunner", "broadcast", "sweep"]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'ibstack' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
