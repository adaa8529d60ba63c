"""The UCX that this process would load: its version, its folder and its modules."""

from __future__ import annotations

import ctypes
from pathlib import Path

from ibstack.core.libraries import load_library

VERBS_MODULES = ("ib", "ib_mlx5", "rdmacm")


def version() -> str:
    function = load_library("libucp.so.0").ucp_get_version_string
    function.restype = ctypes.c_char_p
    return str(function().decode())


def version_at_least(major: int, minor: int) -> bool:
    return tuple(int(part) for part in version().split(".")[:2]) >= (major, minor)


def loaded_copies(stem: str) -> set[Path]:
    """The files of a library that are mapped into this process."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(maxsplit=5)[5]) for line in lines if f"/{stem}." in line or f"/{stem}-" in line}


def module_folder() -> Path:
    load_library("libucp.so.0")
    return min(loaded_copies("libucp")).parent / "ucx"


def modules() -> list[str]:
    return sorted(path.name[len("libuct_") : -len(".so.0")] for path in module_folder().glob("libuct_*.so.0"))


def load_module(name: str) -> None:
    """Raises OSError with the loader's reason, which UCX itself keeps to its debug log."""
    ctypes.CDLL(str(module_folder() / f"libuct_{name}.so.0"))
