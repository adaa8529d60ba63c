"""Keeps what a node has imported shared among its workers.

A worker that only looks at an object writes to its reference count, and so gets a copy of the page. Python 3.12 leaves
the count of an immortal object alone (PEP 683), but has no call that makes one.
"""

import ctypes
import gc
import sys
import types

# Code and its constants. Nothing here has anything to close when it is freed.
_KINDS = frozenset(
    {str, bytes, int, float, tuple, frozenset, dict, property, staticmethod, classmethod}
    | {types.ModuleType, types.FunctionType, types.CodeType, types.CellType, types.BuiltinFunctionType}
    | {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType}
)
_IMMORTAL = 2**32 - 1


def is_possible() -> bool:
    """In these versions, on 64 bits, the mark is a count whose lower half is all ones. None shows that it is so."""
    is_known = sys.implementation.name == "cpython" and sys.version_info[:2] in ((3, 12), (3, 13))
    return is_known and not sys.abiflags and sys.getrefcount(None) == _IMMORTAL == _count_of(None).value


def _count_of(thing: object) -> ctypes.c_uint32:
    return ctypes.c_uint32.from_address(id(thing))


def immortalise_imports() -> None:
    """Call it before gc.freeze(), which hides objects from it."""
    if not is_possible():
        return
    found = gc.get_objects()
    # The collector does not list strings, numbers and code, nor tuples and dicts that hold only those.
    while found := [thing for thing in found if type(thing) in _KINDS or issubclass(type(thing), type)]:
        fresh = []
        for thing in found:
            if sys.getrefcount(thing) < _IMMORTAL:
                _count_of(thing).value = _IMMORTAL
                fresh.append(thing)
        found = gc.get_referents(*fresh)
        for thing in fresh:
            if type(thing) is dict:
                found += thing
            elif type(thing) is types.CodeType:
                found += (thing.co_consts, thing.co_names)
