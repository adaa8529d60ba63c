"""Pickles what a sweep sends, and unpickles what comes back. The scheduler sees only bytes."""

import io
import pickle
import pkgutil
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
from distributed import Future

from ibstack.core.errors import InputError
from ibstack.runtime.sweep.batch import class_name


def is_sent_by_value(definition: type | FunctionType) -> bool:
    """As cloudpickle decides it. Otherwise the worker imports it."""
    module = definition.__module__ or "__main__"
    if module == "__main__":
        return True
    if module == "builtins":  # such as the type of None
        return False
    if any(f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value()):
        return True
    found: Any = sys.modules.get(module)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not definition


class Packer:
    """A class that is sent by value, such as a script's own, must be this very class in results of an earlier process too."""

    def __init__(self) -> None:
        self._classes: dict[str, type | None] = {}
        """None where two have one name."""
        self.futures: list[Future[Any]] = []
        """Those that the function holds."""

    def note_class(self, cls: type) -> None:
        if is_sent_by_value(cls) and self._classes.setdefault(class_name(cls), cls) is not cls:
            self._classes[class_name(cls)] = None

    def class_names(self) -> frozenset[str]:
        return frozenset(name for name, cls in self._classes.items() if cls)

    def pack_function(self, function: object) -> bytes:
        try:
            _FunctionPickler(file := io.BytesIO(), self).dump(function)
        except Exception as error:
            raise InputError(
                f"the function cannot be sent to the workers: {error}.",
                "open files, connections and locks inside it, and not among the variables that it uses.",
            ) from error
        return file.getvalue()

    def pack_inputs(self, inputs: list[Any]) -> bytes:
        _Pickler(file := io.BytesIO(), self).dump(inputs)
        return file.getvalue()

    def unpack(self, pickled: bytes) -> Any:
        return _Unpickler(io.BytesIO(pickled), self._classes).load()

    def unpack_exception(self, pickled: bytes, traceback: str) -> BaseException:
        error: BaseException = RuntimeError(traceback.strip().rpartition("\n")[2])
        with suppress(Exception):  # Many a class of exceptions cannot be made again from its arguments.
            error = self.unpack(pickled).with_traceback(None)
        error.__cause__ = WorkerTraceback(f"\n{traceback.rstrip()}")
        return error


class WorkerTraceback(Exception):
    """Where an input failed on its worker, as text."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer):
        super().__init__(file, protocol=5)
        self._packer = packer

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Future):
            raise InputError("an input holds a Future.", "give it to the function with functools.partial instead.")
        if isinstance(part, type):
            self._packer.note_class(part)
        return super().reducer_override(part)


class _FunctionPickler(_Pickler):
    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, Future):
            return None
        self._packer.futures.append(part)
        return len(self._packer.futures) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, classes: dict[str, type | None]):
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pkgutil", "resolve_name"):
            return lambda wanted: self._classes.get(wanted) or pkgutil.resolve_name(wanted)
        return super().find_class(module, name)
