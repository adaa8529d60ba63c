"""Where code comes from: this ibstack, and the shared libraries of UCX and verbs."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

IMAGE_PREFIX = Path("/opt/ibstack")
RUNTIME_ROOT = Path(__file__).parents[2]
"""The entry of sys.path from which this ibstack was imported."""
UCX_FOLDER = "IBSTACK_UCX_FOLDER"
"""The variable in which runtime/startup/ucx_search.py leaves its choice. Empty stands for the system's."""
SPARE_UCX = "IBSTACK_SPARE_UCX"
"""The variable that names the folder of its last resort."""


def offer_spare_ucx(prefix: str) -> None:
    if prefix:
        os.environ[SPARE_UCX] = f"{prefix}/lib"


def has_verbs_stack(prefix: Path) -> bool:
    """Whether an environment has a UCX or a libibverbs of its own."""
    libraries = (prefix / "lib" / name for name in ("libucp.so.0", "libibverbs.so.1"))
    return str(prefix) not in ("/", "/usr", "/usr/local") and any(map(Path.exists, libraries))


def _ucx_folder() -> str:
    folders = (f"{prefix}/lib" for prefix in (sys.base_prefix, IMAGE_PREFIX))
    usual = next((folder for folder in folders if os.path.exists(f"{folder}/libucp.so.0")), "")
    return os.environ.get(UCX_FOLDER, usual)


@cache
def load_library(soname: str) -> ctypes.CDLL:
    folder = _ucx_folder()
    name = f"{folder}/{soname}" if folder and os.path.exists(f"{folder}/{soname}") else soname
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
