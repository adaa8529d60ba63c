"""Declares settings as dataclass fields, and walks them for the loader, the flags and the reference page."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ibstack.core.settings.kinds import Kind

Section = TypeVar("Section")


def setting(kind: Kind, default: Any, help: str, *, unset: str = "") -> Any:
    """`unset` says in words what a default of None leads to."""
    metadata = {"kind": kind, "help": help, "unset": unset}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def section(cls: type[Any]) -> Any:
    return dataclasses.field(default_factory=cls, metadata={"section": cls})


@dataclass(frozen=True)
class Key:
    path: str
    kind: Kind
    default: Any
    help: str
    unset: str


def _key_name(field: dataclasses.Field[Any]) -> str:
    return field.name.removesuffix("_")


def keys(cls: type[Any], prefix: str = "") -> dict[str, Key]:
    """Every setting of a class by its dotted path."""
    found: dict[str, Key] = {}
    for field in dataclasses.fields(cls):
        path, meta = prefix + _key_name(field), field.metadata
        if "section" in meta:
            found |= keys(meta["section"], path + ".")
        else:
            default = {} if field.default is dataclasses.MISSING else field.default
            found[path] = Key(path, meta["kind"], default, meta["help"], meta["unset"])
    return found


def to_dict(settings: Any) -> dict[str, Any]:
    values = {_key_name(field): getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {name: to_dict(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}


def from_dict(cls: type[Section], values: Mapping[str, Any]) -> Section:
    """The reverse of to_dict. Keys of a newer release are passed over, so old images read new runs."""
    arguments = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if _key_name(field) in values:
            value = values[_key_name(field)]
            if "section" in field.metadata:
                value = from_dict(field.metadata["section"], value)
            arguments[field.name] = tuple(value) if isinstance(value, list) else value
    return cls(**arguments)
