"""Shared libraries: the image's, else those of this Python's own environment, before the system's."""

import ctypes
import sys
from functools import cache
from pathlib import Path

IMAGE_PREFIX = Path("/opt/ibstack")


@cache
def load_library(soname: str) -> ctypes.CDLL:
    files = (Path(prefix, "lib", soname) for prefix in (IMAGE_PREFIX, sys.base_prefix))
    return ctypes.CDLL(str(next(filter(Path.exists, files), soname)), use_errno=True)
