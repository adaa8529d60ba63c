"""Describes functions and inputs by bytes that are the same in every process, and differ if the value does.

A pickle does not serve: it depends on the order of sets, on which strings are one object, and on line numbers.
"""

import dis
import hashlib
import importlib.util
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import (
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import cloudpickle
from distributed import Future

from ibstack.runtime.sweep.packing import Packer, is_sent_by_value
from ibstack.runtime.sweep.store import KEY_BYTES
from ibstack.runtime.sweep.user_modules import UserModules, find_spec

INTEGER = b"i%-14x;"
"""As long as a key, for all but huge ones."""
_FLOAT = struct.Struct("<cd")
# Python fills these in as it goes, or from a class's place in its file.
_INCIDENTAL = {
    "__slotnames__",
    "_abc_impl",
    "__firstlineno__",
    "__static_attributes__",
    "__doc__",
    "_value2member_map_",
}


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


class Fingerprints:
    def __init__(self, packer: Packer, value_of: Callable[[Future[Any]], Any]):
        self.packer, self.value_of, self.modules = packer, value_of, UserModules()
        self._definitions: dict[int, tuple[object, bytes]] = {}

    def of_definition(self, value: object) -> bytes:
        """Of the sweep's function, or of a class that many inputs have."""
        if id(value) not in self._definitions:
            (description := _Description(self, is_input=False)).add(value)
            self._definitions[id(value)] = value, digest(b"".join(description.parts))
        return self._definitions[id(value)][1]

    def of_input(self, value: object) -> tuple[bytes, list[str]]:
        """With each text in it, since any may name a file."""
        (description := _Description(self, is_input=True)).add(value)
        return b"".join(description.parts), description.texts


class _Description:
    __slots__ = ("_is_input", "_known", "_seen", "parts", "texts")

    def __init__(self, known: Fingerprints, *, is_input: bool):
        self._known, self._is_input = known, is_input
        self.parts: list[bytes] = []
        self.texts: list[str] = []
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        kind, parts = type(value), self.parts
        if kind is int:
            parts.append(INTEGER % value)
        elif kind is str:
            self.texts.append(value)
            self._add_name(value)
        elif kind is float:
            parts.append(_FLOAT.pack(b"f", value))
        elif kind is tuple:
            parts.append(b"(%d;" % len(value))
            for item in value:
                self.add(item)
        elif value is None or kind is bool or value is ...:
            parts.append(b"c%a;" % (value,))
        elif kind is bytes or kind is bytearray:
            parts += (b"b" if kind is bytes else b"a", digest(value))
        elif kind is pickle.PickleBuffer:
            parts += (b"b", digest(value.raw()))
        elif kind is frozenset:
            parts.append(b"z")
            self.add(tuple(sorted(value, key=repr)))
        elif isinstance(value, PurePath):
            self._add_names("path", kind.__name__)
            self.add(str(value))
        elif self._is_input and isinstance(value, type | FunctionType | ModuleType):
            parts += (b"d", self._known.of_definition(value))
        elif id(value) in self._seen:
            parts.append(b"r%d;" % self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_name(self, text: str) -> None:
        self.parts.append(b"s%d;%s" % (len(text), text.encode(errors="surrogatepass")))

    def _add_names(self, *texts: str) -> None:
        self.parts.append(b"n%d;" % len(texts))
        for text in texts:
            self._add_name(text)

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if kind is list or kind is dict or kind is set:
            self._add_names(kind.__name__)
            self.add(tuple(value.items() if kind is dict else sorted(value, key=repr) if kind is set else value))
        elif isinstance(value, ModuleType):
            self._add_import(value.__name__)
        elif isinstance(value, type | FunctionType) and not is_sent_by_value(value):
            self._add_import(value.__module__, value.__qualname__)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ClassMethodDescriptorType):  # An enum has one, and it has no pickle.
            self._add_names("method", value.__qualname__)
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, Future) and not self._is_input:
            self.add(self._known.value_of(value))
        elif kind.__module__.startswith("numba.") and hasattr(value, "py_func"):  # Its pickle has a random name.
            self.add((value.py_func, repr(getattr(value, "targetoptions", None))))
        else:
            self._add_reduced(value)

    def _add_import(self, module: str, name: str = "") -> None:
        files = self._known.modules.reached_from(module)
        self._add_names("import", module, name, *(f"{module} {content}" for module, content in files.items()))

    def _add_reduced(self, value: Any) -> None:
        if isinstance(value, str | os.PathLike):
            self.texts.append(os.fsdecode(value))
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            self._add_import(getattr(value, "__module__", None) or "builtins", reduced)
            return
        if isinstance(value, set | frozenset):
            reduced = (reduced[0], frozenset(value), *reduced[2:])
        self._add_names("object")
        self.add(tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced))

    def _add_code(self, code: CodeType) -> None:
        self._add_names("code", str(sys.implementation.cache_tag), code.co_name)
        shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
        names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        self.add((code.co_code, getattr(code, "co_exceptiontable", b""), code.co_consts, shape, names))

    def _add_function(self, function: FunctionType) -> None:
        self._add_names("function")
        codes = list(_with_inner_code(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = tuple((name, function.__globals__[name]) for name in names if name in function.__globals__)
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # empty
                cells.append(cell.cell_contents)
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), used, *cells))
        modules = {value.__name__ for value in (*dict(used).values(), *cells) if isinstance(value, ModuleType)}
        modules |= set(_imports_of(steps, function.__globals__.get("__package__") or ""))
        attributes = {name for code in codes for name in code.co_names}
        for module in sorted({found for top in modules for found in _with_submodules(top, attributes)}):
            if self._known.modules.reached_from(module):
                self._add_import(module)

    def _add_class(self, cls: type) -> None:
        self._known.packer.note_class(cls)
        self._add_names("class", cls.__qualname__)
        members = (
            (name, member)
            for name, member in sorted(vars(cls).items())
            if name not in _INCIDENTAL and not isinstance(member, GetSetDescriptorType | MemberDescriptorType)
        )
        self.add((type(cls), cls.__bases__, *members))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _imports_of(steps: list[dis.Instruction], package: str) -> Iterator[str]:
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield importlib.util.resolve_name("." * level.argval + step.argval, package)


def _with_submodules(module: str, attributes: set[str]) -> Iterator[str]:
    """Those that a function could reach through it, by the names that it uses."""
    yield module
    if (spec := find_spec(module)) and spec.submodule_search_locations:
        for name in attributes:
            if name.isidentifier() and find_spec(f"{module}.{name}"):
                yield from _with_submodules(f"{module}.{name}", attributes)
