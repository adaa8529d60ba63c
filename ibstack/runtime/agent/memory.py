"""The memory that counts against a worker's limit."""

import mmap
import os
import re
from pathlib import Path

from ibstack.core.files import read_line
from ibstack.core.slurm.jobs import Group

# Up to here it is the libraries' code, and not worth a slower look.
_LITTLE_SHARED = 128 * 2**20


def memory_limit(group: Group) -> int:
    """A worker's share of its job, unless `--memory-limit` has set another. 0 is none."""
    import dask.config

    return int(dask.config.get("ibstack.memory-limit", group.memory_per_worker))


class MemoryGauge:
    """It is read ten times a second, so it keeps its file open. psutil takes ten times as long, and has no RssShmem."""

    def __init__(self, pid: int, workers_on_node: int, limit: int):
        # Spilling cannot free shared memory, so a worker that was charged all of it could stay paused for ever.
        self._most_shared = limit // 4
        self._pid, self._workers_on_node = pid, workers_on_node
        self._statm = os.open(f"/proc/{pid}/statm", os.O_RDONLY)

    def read(self) -> int:
        """What is resident, but of shared memory, such as a broadcast, one worker's part. So the node counts it once."""
        _, resident, files_and_shared, _ = os.pread(self._statm, 128, 0).split(maxsplit=3)
        charged = int(resident) * mmap.PAGESIZE
        if int(files_and_shared) * mmap.PAGESIZE > _LITTLE_SHARED:
            found = re.search(rb"RssShmem:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_bytes())
            shared = 1024 * int(found[1]) if found else 0
            charged -= shared - min(shared // self._workers_on_node, self._most_shared)
            # The kernel takes back the pages of a mapped file when it needs them.
            charged -= max(0, int(files_and_shared) * mmap.PAGESIZE - shared - _LITTLE_SHARED)
        return charged

    def close(self) -> None:
        os.close(self._statm)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since this node booted, in any cgroup."""
    return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", read_line(Path("/proc/vmstat")))))
