"""Warns of a scratch folder on which spilling would do harm."""

import re
from pathlib import Path

from ibstack.core.files import NETWORK_FILE_SYSTEMS, read_line

_IN_MEMORY = ("tmpfs", "ramfs")


def scratch_warning(scratch: Path, mounts: Path = Path("/proc/self/mounts")) -> list[str]:
    kind = _file_system_of(scratch, mounts)
    if kind in _IN_MEMORY:
        return [f"The scratch folder is in memory ({kind}), so spilling frees none. Set `scratch` to a local disk."]
    if re.fullmatch(NETWORK_FILE_SYSTEMS, kind):
        return [f"The scratch folder is on a network file system ({kind}). Set `scratch` to a local disk."]
    return []


def is_in_memory(scratch: Path) -> bool:
    return _file_system_of(scratch.resolve(), Path("/proc/self/mounts")) in _IN_MEMORY


def is_on_local_disk(scratch: Path) -> bool:
    return not scratch_warning(scratch.resolve())


def store_folder(scratch: Path) -> Path:
    return scratch / "store"


def _file_system_of(folder: Path, mounts: Path) -> str:
    """The type of the deepest mount that holds the folder. Of two at one place, the later hides the earlier."""
    deepest, found = "", ""
    for line in read_line(mounts).splitlines():
        _, point, kind, *_ = line.split()
        if folder.is_relative_to(point.replace("\\040", " ")) and len(point) >= len(deepest):
            deepest, found = point, kind
    return found
