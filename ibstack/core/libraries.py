"""Shared libraries: the image's, else those of this Python's own environment, before the system's."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

IMAGE_PREFIX = Path("/opt/ibstack")


@cache
def load_library(soname: str) -> ctypes.CDLL:
    files = (Path(prefix, "lib", soname) for prefix in (IMAGE_PREFIX, sys.base_prefix))
    name = str(next(filter(Path.exists, files), soname))
    # CDLL would hold the GIL while the library starts, which takes UCX 0.4 s.
    ctypes.CDLL(None).dlopen(os.fsencode(name), os.RTLD_NOW)
    return ctypes.CDLL(name, use_errno=True)


def memory_file(name: str) -> int:
    """A descriptor that children do not inherit. Conda's Pythons have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(descriptor, False)
    return descriptor
