"""`ibstack.local_cuda_cluster()`. It joins the settings loader to the runtime, which may not import each other."""

import os
from pathlib import Path
from typing import Any

from ibstack.host.settings import layers
from ibstack.runtime.gpu.devices import visible_gpus
from ibstack.runtime.gpu.local import start_cluster


def local_cuda_cluster(
    *, config: str | os.PathLike[str] | None = None, profile: str | None = None, **settings: Any
) -> Any:
    """Start a `dask_cuda.LocalCUDACluster` on this machine, with no Slurm, from the settings that a run would have.

    The arguments are those of `Cluster`. There is a worker for each visible GPU, unless `gpus_per_node` is among them.
    """
    if "gpus_per_node" not in settings:
        settings["gpus_per_node"] = len(visible_gpus()) or 1
    return start_cluster(layers.load(settings, Path(config) if config else None, profile).spec)
