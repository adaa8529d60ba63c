"""Shared libraries, from this Python's own environment before the system's."""

import ctypes
import sys
from functools import cache
from pathlib import Path


@cache
def load_library(soname: str) -> ctypes.CDLL:
    beside_python = Path(sys.base_prefix, "lib", soname)
    return ctypes.CDLL(str(beside_python) if beside_python.exists() else soname, use_errno=True)
