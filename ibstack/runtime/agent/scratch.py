"""Warns of a scratch folder on which spilling would do harm."""

import re
from pathlib import Path

from ibstack.core.files import NETWORK_FILE_SYSTEMS, read_line

_IN_MEMORY = ("tmpfs", "ramfs")


def scratch_warning(scratch: Path, mounts: Path = Path("/proc/self/mounts")) -> list[str]:
    entries = [line.split() for line in read_line(mounts).splitlines()]
    holders = [(point, kind) for _, point, kind, *_ in entries if scratch.is_relative_to(point.replace("\\040", " "))]
    kind = max(reversed(holders), key=lambda holder: len(holder[0]), default=("", ""))[1]
    if kind in _IN_MEMORY:
        return [f"The scratch folder is in memory ({kind}), so spilling frees none. Set `scratch` to a local disk."]
    if re.fullmatch(NETWORK_FILE_SYSTEMS, kind):
        return [f"The scratch folder is on a network file system ({kind}). Set `scratch` to a local disk."]
    return []
