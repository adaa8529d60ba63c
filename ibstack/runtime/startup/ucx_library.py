"""The UCX that this process would load: its version, its folder and its modules."""

import ctypes
import sys
from pathlib import Path

from ibstack.comm import libucp
from ibstack.core.libraries import load_library

VERBS_MODULES = ("ib", "ib_mlx5", "rdmacm")


def version() -> str:
    return str(libucp.functions().ucp_get_version_string().decode())


def version_at_least(major: int, minor: int) -> bool:
    return libucp.version() >= (major, minor)


def loaded_copies(stem: str) -> set[Path]:
    """The files of a library that are mapped into this process."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(maxsplit=5)[5]) for line in lines if f"/{stem}." in line or f"/{stem}-" in line}


def mixed_stacks() -> list[str]:
    """A sentence for each library that this process has loaded from two places."""
    found = [loaded_copies(library) for library in ("libucp", "libucs", "libibverbs", "librdmacm")]
    return [f"two stacks are mixed: {', '.join(map(str, sorted(copies)))}" for copies in found if len(copies) > 1]


def module_folder() -> Path:
    load_library("libucp.so.0")
    return min(loaded_copies("libucp")).parent / "ucx"


def modules() -> list[str]:
    return sorted(path.name[len("libuct_") : -len(".so.0")] for path in module_folder().glob("libuct_*.so.0"))


def load_provider(name: str) -> None:
    """Without its provider, libibverbs lists no device. Raises OSError."""
    load_library("libibverbs.so.1")
    folder = min(loaded_copies("libibverbs")).parent
    settings = Path(sys.base_prefix if folder.is_relative_to(sys.base_prefix) else "/", "etc/libibverbs.d")
    files = sorted(folder.glob(f"libibverbs/lib{name}-rdmav*.so"))
    if not files or not (settings / f"{name}.driver").exists():
        raise FileNotFoundError(f"it is missing from {folder}/libibverbs or from {settings}")
    ctypes.CDLL(str(files[0]))


def verbs_devices() -> dict[str, ctypes.c_void_p]:
    """By name, those for which libibverbs has a provider."""
    verbs, count = load_library("libibverbs.so.1"), ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    listing = verbs.ibv_get_device_list(ctypes.byref(count))
    handles = [ctypes.c_void_p(listing[index]) for index in range(count.value if listing else 0)]
    return {verbs.ibv_get_device_name(handle).decode(): handle for handle in handles}


def load_module(name: str) -> None:
    """Raises OSError with the loader's reason, which UCX itself keeps to its debug log."""
    ctypes.CDLL(str(module_folder() / f"libuct_{name}.so.0"))
