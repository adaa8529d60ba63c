"""Declares settings as dataclass fields, and walks them for the loader, the flags and the reference page."""

import dataclasses
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ibstack.core.records import key_name
from ibstack.core.settings.value_types import ValueType


def setting(kind: ValueType, default: Any, help: str, *, unset: str = "") -> Any:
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
    kind: ValueType
    default: Any
    help: str
    unset: str


def keys(cls: type[Any], prefix: str = "") -> dict[str, Key]:
    """Every setting of a class by its dotted path."""
    found: dict[str, Key] = {}
    for field in dataclasses.fields(cls):
        path, meta = prefix + key_name(field), field.metadata
        if "section" in meta:
            found |= keys(meta["section"], path + ".")
        else:
            default = {} if field.default is dataclasses.MISSING else field.default
            found[path] = Key(path, meta["kind"], default, meta["help"], meta["unset"])
    return found


def value_of(settings: object, path: str) -> Any:
    # `from` is a keyword, so its field is named from_.
    return attrgetter(f"{path}_" if path.endswith(".from") else path)(settings)
