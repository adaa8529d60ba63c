"""Typed records to and from JSON, for every file and message that crosses a process."""

import dataclasses
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from ibstack.core.files import read_json, write_json

Record = TypeVar("Record")
_field_types: Any = cache(get_type_hints)


def key_name(field: "dataclasses.Field[Any]") -> str:
    return field.name.removesuffix("_")


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {key_name(field): encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return list(map(encode, value)) if isinstance(value, list | tuple | frozenset) else value


def decode(cls: type[Record], values: Any) -> Record:
    """Raises TypeError for what is no such record. Keys of a newer release are passed over."""
    if not isinstance(values, dict):
        raise TypeError(f"{cls.__name__} needs an object")
    given = [field for field in dataclasses.fields(cls) if key_name(field) in values]  # type: ignore[arg-type]
    return cls(**{field.name: _as_type(_field_types(cls)[field.name], values[key_name(field)]) for field in given})


def _as_type(hint: Any, value: Any) -> Any:
    if get_origin(hint) is UnionType:
        return None if value is None else _as_type(get_args(hint)[0], value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return decode(hint, value)
    if (container := get_origin(hint)) in (list, tuple, frozenset):
        return container(_as_type(get_args(hint)[0], item) for item in value)
    if container is dict and isinstance(value, dict):
        return {key: _as_type(get_args(hint)[1], item) for key, item in value.items()}
    return value


def read_record(path: Path, cls: type[Record]) -> Record | None:
    """None if the file is missing, empty or damaged."""
    try:
        return decode(cls, read_json(path) or None)
    except TypeError:
        return None


def write_record(path: Path, record: object, mode: int = 0o600) -> None:
    write_json(path, encode(record), mode)
