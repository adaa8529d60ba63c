"""Reads YAML as text with line numbers. PyYAML's own typing would turn 12:00:00 into 43200 and 0123 into 83."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from ibstack.core.errors import InputError
from ibstack.core.files import UNDECODABLE, as_text
from ibstack.core.ownership import require_own
from ibstack.core.settings.value_types import Text

_MOST_BYTES = 1_000_000
_MOST_DEPTH = 20
_MOST_VALUES = 20_000
_COLON = re.compile(r"\s*:")
_NULLS = ("", "~", "null")


def load(path: Path, *, sets: bool = False, must_be_own: bool = False) -> dict[str, Any]:
    """Mappings, lists, Text, and None for an empty value. With `sets`, {a, b} is a list."""
    text = _with_plain_spaces(as_text(_read(path, must_be_own)))
    try:
        documents = [document for document in _Reader(text, path, sets).documents() if document is not None]
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, path) from error
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents.", "remove the --- lines between them.")
    if documents and not isinstance(documents[0], dict):
        place = getattr(documents[0], "place", path)
        raise InputError(f"{place}: expected settings.", "write one `key: value` a line, with a space after the colon.")
    return dict(documents[0]) if documents else {}


def _read(path: Path, must_be_own: bool) -> bytes:
    try:
        if must_be_own:
            require_own(path)  # Opening another's named pipe would hang.
        with path.open("rb") as file:
            if must_be_own:
                require_own(path, os.fstat(file.fileno()))
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "`ibstack init` writes a settings file.") from error
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MB.", "this cannot be a settings file; check its name.")
    return data


def _with_plain_spaces(text: str) -> str:
    """Old editors and web pages leave line ends, tabs and no-break spaces that YAML would refuse or take for text."""
    text = re.sub(r"(?m)^([ \xa0]*[\w.-]+:)[\t\xa0]+", r"\1 ", re.sub(r"\r+\n?", "\n", text.rstrip("\x1a")))
    return re.sub(r"(?m)^\xa0[ \xa0]*", lambda indent: " " * len(indent[0]), text)


def _syntax_error(error: yaml.YAMLError, text: str, path: Path) -> InputError:
    mark = getattr(error, "problem_mark", None)
    number = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    line = text.split("\n")[min(number, text.count("\n"))]
    hint = "indent with spaces, not tabs." if "\t" in line else "check the indentation, and quote text with : # * or {."
    if line.startswith("```"):
        hint = "remove the ``` lines that came with the pasted text."
    problem = getattr(error, "problem", None) or getattr(error, "reason", "bad syntax")
    return InputError(f"{path}, line {number + 1}: this is not valid YAML: {problem}.", hint, excerpt=line[:200])


class _Reader:
    """Builds values from the parser's events.

    `yaml.compose` would build the whole tree before any limit applies, and refuses an anchor's name that is used again.
    """

    def __init__(self, text: str, path: Path, sets: bool):
        self._events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._path, self._sets = path, sets
        self._lines = re.split("[\n\x85\u2028\u2029]", text)
        self._anchors: dict[str, Any] = {}
        self._values = self._characters = 0

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _value(self, event: Any, depth: int) -> Any:
        place = f"{self._path}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"{place}: *{event.anchor} refers to nothing.", "put quotes around text with a *.")
            self._count_expanded(self._anchors[event.anchor], depth, place)
            return self._anchors[event.anchor]
        self._count(getattr(event, "value", ""), depth, place)
        value: Any
        if event.tag and event.tag.rpartition(":")[2] not in ("str", "int", "float", "bool", "map", "seq"):
            raise InputError(f"{place}: the tag {event.tag} means nothing here.", "put quotes around text with a !.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth, place)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _count_expanded(self, value: Any, depth: int, place: str) -> None:
        """An alias costs as much as what it stands for, since later steps walk every copy."""
        self._count(value if isinstance(value, str) else "", depth, place)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            for item in value:
                self._count_expanded(item, depth + 1, place)

    def _count(self, text: str, depth: int, place: str) -> None:
        self._values += 1
        self._characters += len(text)
        if self._characters > _MOST_BYTES:
            raise InputError(f"{place}: the file expands to over 1 MB of text.", "check its aliases.")
        if self._values > _MOST_VALUES:
            raise InputError(f"{place}: the file expands to over {_MOST_VALUES:,} values.", "check its aliases.")
        if depth > _MOST_DEPTH:
            raise InputError(f"{place}: values are nested over {_MOST_DEPTH} deep.", "check its brackets.")

    def _scalar(self, event: Any, place: str) -> Text | None:
        text = Text(event.value)
        text.place, text.plain = place, not event.style and not str(event.tag).endswith("str")
        if UNDECODABLE in text:  # In a comment, the encoding makes no difference.
            raise InputError(f"{place}: the text is not UTF-8.", "save the file as UTF-8.")
        if text.plain and re.fullmatch("[\u201c\u201e\u2018].*[\u201c\u201d\u2019]", text):
            raise InputError(f"{place}: {text} has typographic quotes.", f'write "{text[1:-1]}".')
        return None if text.plain and text.lower() in _NULLS else text

    def _is_stray(self, key: Any) -> bool:
        """In {hosts: a,b}, YAML takes b for a key with no value."""
        return not _COLON.match(self._lines[key.end_mark.line], key.end_mark.column)

    def _mapping(self, depth: int, place: str) -> dict[str, Any] | list[Text]:
        strays: list[Text] = []
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, value = self._value(event, depth + 1), self._value(next(self._events), depth + 1)
            if not isinstance(key, Text):
                raise InputError(f"{place}: a key is empty, or is not text.", "put quotes around text with { or [.")
            if value is None and self._is_stray(event):
                strays.append(key)
            elif key == "<<":
                for source in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(source, dict):
                        raise InputError(f"{key.place}: << needs a mapping.", "give it the *name of one.")
                    merged |= source
            elif key in own:
                raise duplicate(key, next(first for first in own if first == key))
            else:
                own[key] = value
        if strays and (own or merged or not self._sets):
            hint = "put quotes around a value with a comma."
            raise InputError(f"{strays[0].place}: {strays[0]} stands alone after a comma.", hint)
        if strays:
            return strays
        return {key: value for key, value in merged.items() if key not in own} | own


def duplicate(key: str, first: str) -> InputError:
    earlier = getattr(first, "place", "").rpartition(", ")[2]
    message = f"{getattr(key, 'place', '')}: {key} is set twice" + (f", first on {earlier}." if earlier else ".")
    return InputError(message.removeprefix(": "), "keep one of the two.")
