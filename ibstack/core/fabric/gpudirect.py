"""Whether this node's kernel lets an RDMA adapter reach GPU memory."""

import re
from pathlib import Path

from ibstack.core.fabric.ports import SYSFS
from ibstack.core.files import read_line

DMABUF = "dmabuf"
# The files that UCX itself looks for.
_PEER_MEMORY = {
    "module/nvidia_peermem/version": "nvidia_peermem",
    "module/nv_peer_mem/version": "nv_peer_mem",
    "kernel/mm/memory_peers/nv_mem/version": "nv_peer_mem",
}
_FIRST_KERNEL_WITH_DMABUF = (5, 12)


def gpudirect_by(kernel: str, sysfs: Path = SYSFS, proc: Path = Path("/proc")) -> str:
    """What provides GPUDirect RDMA: a kernel module's name, or dmabuf. Empty if nothing does."""
    if module := next((module for file, module in _PEER_MEMORY.items() if (sysfs / file).exists()), None):
        return module
    is_open = "Open Kernel Module" in read_line(proc / "driver/nvidia/version")
    is_recent = tuple(map(int, re.findall(r"\d+", kernel)[:2])) >= _FIRST_KERNEL_WITH_DMABUF
    return DMABUF if is_open and is_recent else ""
