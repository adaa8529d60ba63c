"""Reads another process's memory with one copy, and with no state for each peer."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Sequence

from ibstack.comm.libucp import address_of

_PR_SET_PTRACER = 0x59616D61
_MOST_SPANS = 1024
# A few milliseconds, so that the loop goes on between the steps of a large frame.
_STEP_BYTES = 16 * 2**20

_libc = ctypes.CDLL(None, use_errno=True)
_readv = _libc.process_vm_readv
_readv.restype = ctypes.c_ssize_t
_readv.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]


def let_descendants_read(ancestor: int) -> None:
    """Under Yama only this process's ancestors could. A child does not inherit it, and without Yama it does nothing."""
    _libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(ancestor), 0, 0, 0)


def _copy(pid: int, targets: list[int], sources: list[int]) -> int:
    """Each list holds addresses and sizes in turn."""
    pack, count = struct.Struct(f"{len(targets)}N").pack, len(targets) // 2
    return int(_readv(pid, pack(*targets), count, pack(*sources), count, 0))


def can_read(pid: int) -> bool:
    """Not across user namespaces, for one. The kernel checks the permission before the address."""
    spare = ctypes.c_char()
    return pid > 0 and _copy(pid, [ctypes.addressof(spare), 1], [0, 1]) < 0 and ctypes.get_errno() == errno.EFAULT


def is_write_protected(view: memoryview) -> bool:
    """As a file that is mapped for reading is, and a bytes object is not. It copies a byte onto itself to see."""
    if not (view.readonly and view.nbytes):
        return False
    first_byte = [address_of(view), 1]
    return _copy(os.getpid(), first_byte, first_byte) < 0


def read_in_steps(pid: int, addresses: Sequence[int], buffers: Sequence[memoryview]) -> Iterator[None]:
    """Fills the buffers, and yields between steps."""
    targets: list[int] = []
    sources: list[int] = []
    planned = 0

    def step() -> None:
        if (copied := _copy(pid, targets, sources)) != planned:
            number = ctypes.get_errno() if copied < 0 else errno.EFAULT
            raise OSError(number, f"cannot read the peer's memory: {os.strerror(number)}")

    for source, buffer in zip(addresses, buffers, strict=True):
        target = address_of(buffer)
        for start in range(0, len(buffer), _STEP_BYTES):
            if planned >= _STEP_BYTES or len(targets) == 2 * _MOST_SPANS:
                step()
                targets, sources, planned = [], [], 0
                yield
            size = min(_STEP_BYTES, len(buffer) - start)
            targets += (target + start, size)
            sources += (source + start, size)
            planned += size
    step()
