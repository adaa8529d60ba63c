"""Where code comes from. Shared libraries are the image's, else those of this Python's environment, else the system's."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

IMAGE_PREFIX = Path("/opt/ibstack")
RUNTIME_ROOT = Path(__file__).parents[2]
"""The entry of sys.path from which this ibstack was imported."""


@cache
def load_library(soname: str) -> ctypes.CDLL:
    files = (Path(prefix, "lib", soname) for prefix in (IMAGE_PREFIX, sys.base_prefix))
    name = str(next(filter(Path.exists, files), soname))
    # CDLL would hold the GIL while the library starts, which takes UCX 0.4 s.
    ctypes.CDLL(None).dlopen(os.fsencode(name), os.RTLD_NOW)
    return ctypes.CDLL(name, use_errno=True)


def own_module(name: str) -> list[str]:
    """As `python -m`, for this very ibstack, and safe from a stray random.py in the working folder."""
    path = f"sys.path[:] = [{str(RUNTIME_ROOT)!r}, *filter(None, sys.path)]"
    return [sys.executable, "-c", f"import sys; {path}; import runpy; runpy.run_module({name!r}, run_name='__main__')"]


def memory_file(name: str) -> int:
    """A descriptor that children do not inherit. Conda's Pythons have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(descriptor, False)
    return descriptor
