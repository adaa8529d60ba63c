"""A function of distributed's that ibstack replaces with a cached one."""

from functools import cache
from typing import Any

import distributed.versions
import distributed.worker


def cache_worker_versions() -> None:
    """Looking versions up tries imports that fail, and each failure searches the shared file system."""
    module: Any = distributed.worker
    module.get_versions = cache(distributed.versions.get_versions)
    module.get_versions()
