"""The real cupy_backends, with the CUDA runtime that is linked into it led to the stand-in of cuda.c.

That runtime talks to its driver through private tables, so it cannot run above a stand-in. x86-64 only.
"""

import ctypes
import mmap
import struct
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMBOL_TABLE = 2


def _symbols(library):
    """Names and offsets, those of hidden functions too."""
    data = Path(library).read_bytes()
    (start,), (count,) = struct.unpack_from("<Q", data, 0x28), struct.unpack_from("<H", data, 0x3C)
    sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
    _, _, _, _, table, size, link, *_ = next(section for section in sections if section[1] == _SYMBOL_TABLE)
    names = sections[link][4]
    for name, _, _, _, offset, _ in _SYMBOL.iter_unpack(data[table : table + size]):
        yield data[names + name : data.index(0, names + name)].decode(), offset


def _lead_to_stand_in(library):
    driver, offsets = ctypes.CDLL("libcuda.so.1"), dict(_symbols(library))
    base = ctypes.cast(ctypes.CDLL(library).PyInit_runtime, ctypes.c_void_p).value - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        _, through_bindings, function = name.partition("cyruntime_")
        if through_bindings and hasattr(driver, function):  # From 14.3 it keeps pointers into cuda.bindings' copy.
            ctypes.c_void_p.from_address(base + offset).value = ctypes.cast(driver[function], ctypes.c_void_p).value
        elif name.startswith("cuda") and offset and hasattr(driver, name):
            page = ctypes.c_void_p((base + offset) & -mmap.PAGESIZE)
            ctypes.CDLL(None).mprotect(page, 2 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
            # movabs rax, FUNCTION; jmp rax
            jump = b"\x48\xb8" + bytes(ctypes.cast(driver[name], ctypes.c_void_p)) + b"\xff\xe0"
            ctypes.memmove(base + offset, jump, len(jump))


_spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if Path(folder) != Path(__file__).parent])
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
_lead_to_stand_in(import_module("cupy_backends.cuda.api.runtime").__file__)
