"""The types that a setting can have. Each reads text from a file or a flag, or a value from Python."""

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ibstack.core import units
from ibstack.core.errors import InputError, suggest

MAX_WORKERS = 1_000_000
_NO = ("false", "no", "off", "n", "0")
_YES = ("true", "yes", "on", "y", "1")


class Text(str):
    """A scalar from a settings file, with its place. `plain` means that it had no quotes."""

    place = ""
    plain = True


@dataclass(frozen=True)
class ValueType:
    name: str
    read: Callable[[Any], Any]
    show: Callable[[Any], str] = str


def _text(raw: Any) -> str:
    if isinstance(raw, os.PathLike):
        raw = os.fspath(raw)
    if not isinstance(raw, str | int | float):
        found = "a mapping" if isinstance(raw, Mapping) else "a list" if isinstance(raw, list | tuple) else raw
        raise InputError(f"expected one value, but found {found}.", "put quotes around text with [, { or ': '.")
    if "\0" in str(raw):
        raise InputError("the text has a NUL character.", "remove it: no program can be given one.")
    return str(raw)


def _line(raw: Any) -> str:
    text = _text(raw)
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(f"{text!r} has a line break or a control character.", "write it on one line.")
    return text


def _word(raw: Any) -> str:
    return _line(raw).strip()


def _flag(raw: Any) -> bool:
    word = units.normalise_word(_word(raw))
    if word not in _YES + _NO:
        raise InputError(f"{word!r} is neither true nor false.", "write true or false.")
    return word in _YES


def count(least: int = 1, most: int = MAX_WORKERS) -> ValueType:
    def read(raw: Any) -> int:
        number = units.parse_count(_word(raw))
        if not least <= number <= most:
            raise InputError(f"{number:,} is out of range.", f"give a number from {least:,} to {most:,}.")
        return number

    return ValueType("number", read)


def _workers(raw: Any) -> int:
    """Only a program can start a run with none, to scale it later."""
    return 0 if type(raw) is int and raw == 0 else int(count().read(raw))


def size(least: int = 0) -> ValueType:
    def read(raw: Any) -> int:
        value = raw if type(raw) is int else units.parse_size(_word(raw))
        if not least <= value < 2**60:
            raise InputError(
                f"{raw!s} is out of range.",
                f"give at least {units.exact_size(least)}." if value < least else "check the unit.",
            )
        return value

    return ValueType("size", read, units.exact_size)


def duration(least: int = 1, *, optional: bool = False) -> ValueType:
    """With `optional`, "never" and its like give 0."""

    def read(raw: Any) -> int:
        if optional and _word(str(raw)).lower() in (*_NO, "0s", "never", "none"):
            return 0
        if isinstance(raw, timedelta):
            raw = raw.total_seconds()
        seconds = round(raw) if type(raw) in (int, float) and math.isfinite(raw) else units.parse_duration(_word(raw))
        if not least <= seconds <= 366 * 86400:
            raise InputError(
                f"{units.format_duration(max(seconds, 0))} is out of range.",
                f"give a time from {units.format_duration(least)} to a year.",
            )
        return seconds

    return ValueType("time", read, lambda seconds: units.format_duration(seconds) if seconds else "never")


def choice(*options: str, no: str = "") -> ValueType:
    """`no` is the option that false means: YAML tools rewrite an unquoted off as false."""

    def read(raw: Any) -> str:
        word = units.normalise_word(_word(raw)).removesuffix("://").replace("_", "-")
        if no and word in _NO:
            return no
        if word not in options:
            raise InputError(f"{_word(raw)!r} is not a choice here.", suggest(word, options, "choices"))
        return word

    return ValueType(" | ".join(options), read)


def listed(read_item: Callable[[Any], str], name: str = "list") -> ValueType:
    def read(raw: Any) -> tuple[str, ...]:
        items = raw if isinstance(raw, list | tuple) else [raw]
        return tuple(read_item(item) for item in items if item is not None)

    return ValueType(name, read, lambda items: ", ".join(items))


def _names(raw: Any) -> tuple[str, ...]:
    """Names hold no comma, so one parts them."""
    return tuple(name.strip() for item in listed(_word).read(raw) for name in item.split(",") if name.strip())


def as_mapping(raw: Any) -> dict[str, Any]:
    """A mapping, or NAME=VALUE items as flags give them."""
    if isinstance(raw, Mapping):
        return {_line(key): value for key, value in raw.items()}
    pairs = [_text(item).partition("=") for item in (raw if isinstance(raw, list | tuple) else [raw])]
    for name, equals, _ in pairs:
        if not equals:
            raise InputError(f"{name!r} has no value.", f"write {name}: VALUE, or on the command line {name}=VALUE.")
    return {name: value for name, _, value in pairs}


def _environment(raw: Any) -> dict[str, str]:
    variables = {name: "" if value is None else _text(value) for name, value in as_mapping(raw).items()}
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{name!r} cannot name a variable.", "use letters, digits and underscores.")
    return variables


def _variable_names(raw: Any) -> tuple[str, ...]:
    names = tuple(word for name in _names(raw) for word in name.split())
    for name in names:
        if not re.fullmatch(r"[A-Za-z_*?][\w*?]*", name):  # What follows an = may be a token, and is not shown.
            shown = re.sub("=.*", "=...", name)
            raise InputError(
                f"{shown!r} is not a variable's name.", "give the name alone, with no $; `env` sets values."
            )
    return names


def _amounts(raw: Any) -> dict[str, float]:
    amounts = {name: _word(value).replace("_", "") for name, value in as_mapping(raw).items()}
    for name, amount in amounts.items():
        if not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d\d?)?", amount):
            raise InputError(f"the amount of {name}, {amount!r}, is not a number.", f"write {name}: 1.")
    return {name: float(amount) for name, amount in amounts.items()}


def _typed(raw: Any) -> Any:
    """Values of unknown type, by YAML 1.2's rules: 12:00:00 and 0123 stay text."""
    if isinstance(raw, Mapping):
        return {str(key): _typed(value) for key, value in raw.items()}
    if isinstance(raw, list | tuple):
        return [_typed(item) for item in raw]
    if not isinstance(raw, str | int | float | None):
        raise InputError(f"{raw!r} cannot be saved with a run.", "use text, numbers, lists and dicts.")
    # Quotes make no difference to a number, unless reading it would lose something, as with "3.10".
    if not isinstance(raw, Text) or not (
        raw.plain or re.fullmatch(r"(?i:true|false)|(0|[1-9]\d*)(\.0|\.\d*[1-9])?", raw)
    ):
        return str(raw) if isinstance(raw, str) else raw
    if raw.lower() in ("true", "false", "yes", "no", "on", "off"):
        return raw.lower() in _YES
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,18})", raw):
        return int(raw)
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d\d?)?", raw):
        return float(raw)
    return str(raw)


def _free_form(raw: Any) -> dict[str, Any]:
    pairs = as_mapping(raw)
    if not isinstance(raw, Mapping):
        pairs = {key: Text(value) for key, value in pairs.items()}
    return {key: _typed(value) for key, value in pairs.items()}


def _words(raw: Any) -> tuple[str, ...]:
    if isinstance(raw, list | tuple):
        return tuple(_line(word) for word in raw if word is not None)
    try:
        return tuple(shlex.split(_text(raw)))
    except ValueError as error:
        raise InputError(f"{raw!r} has an open quote.", "close it, or write the words as a list.") from error


def _options(raw: Any) -> tuple[str, ...]:
    """Command-line options, with `--name value` joined into `--name=value`."""
    options: list[str] = []
    for item in filter(None, raw if isinstance(raw, list | tuple) else [raw]):
        text = _word(item).removeprefix("#SBATCH").strip()
        if text == "[]":  # A flag's way to say none.
            continue
        whole = re.fullmatch(r"--[\w-]+=[^'\"]*", text) and not re.search(r"\s-", text)
        for word in [text] if whole else _words(text):
            if word.startswith("-"):
                options.append(word)
            elif options and re.fullmatch(r"--[\w-]+|-\w", options[-1]):
                options[-1] += f"={word}" if options[-1].startswith("--") else word
            else:
                raise InputError(
                    f"{word!r} is not an option.", "write options as --name=value, one to a flag, or [] for none."
                )
    return tuple(options)


def _name(raw: Any) -> str:
    name = _word(raw)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InputError(
            f"{name!r} cannot be a name: it has to serve as a folder and as a Slurm job name.",
            "use up to 64 ASCII letters, digits, dots, hyphens and underscores.",
        )
    return name


def _span(raw: Any) -> tuple[int, int]:
    if isinstance(raw, Mapping) and [key.lower()[:3] for key in sorted(raw)] == ["max", "min"]:
        raw = [raw[key] for key in sorted(raw, reverse=True)]
    ends = list(raw) if isinstance(raw, list | tuple) else _word(raw).split(":")
    if len(ends) != 2:
        raise InputError(f"{raw!r} is not a range.", "write MIN:MAX, such as 0:500.")
    least, most = count(0).read(ends[0]), count(1).read(ends[1])
    if least > most:
        raise InputError(f"the minimum {least} is above the maximum {most}.", f"write {most}:{least}.")
    return least, most


def _by_role(raw: Any) -> str | dict[str, str]:
    if not isinstance(raw, Mapping):
        return _word(raw)
    roles = choice("scheduler", "workers", "clients")
    aliases = {"worker": "workers", "client": "clients"}
    return {roles.read(aliases.get(role.lower(), role)): _word(value) for role, value in raw.items() if value}


def _alternatives(raw: Any) -> str:
    """Slurm takes several partitions with commas between them."""
    names = raw if isinstance(raw, list | tuple) else _word(raw).split(",")
    return ",".join(filter(None, (_word(name) for name in names if name is not None)))


def _cluster(raw: Any) -> str:
    name = _alternatives(raw)
    if "," in name or name == "all":
        raise InputError(f"a run's jobs have to be on one cluster, and this names {name}.", "choose one.")
    return name


def _address(raw: Any) -> str:
    word = _word(raw)
    if word.lower() in ("off", "false", "no", "none"):
        return "off"
    address = f"127.0.0.1:{word}" if word.isdecimal() else word
    match = re.fullmatch(r"[\w.-]*:(\d{1,5})", address)
    if not match or int(match[1]) > 65535:
        raise InputError(f"{word!r} is no address.", "write PORT, HOST:PORT or off.")
    return address


def _script(raw: Any) -> str:
    lines = raw if isinstance(raw, list | tuple) else [raw]
    return "\n".join(_text(line).rstrip("\n") for line in lines if line is not None)


def _size_or_share(raw: Any) -> int | float:
    text = _word(raw).lower()
    if re.fullmatch(r"0?\.\d+|1\.0+|1", text):
        return float(text)
    if re.fullmatch(r"(100|\d\d?(\.\d+)?) ?%", text):
        return float(text.rstrip("% ")) / 100
    return int(size().read(raw))


def _show_pairs(pairs: Mapping[str, Any] | str) -> str:
    return pairs if isinstance(pairs, str) else ", ".join(f"{key}={value}" for key, value in pairs.items())


WORKERS = ValueType("number", _workers)
WORD = ValueType("text", _word)
PATH = ValueType("path", _line)
PARTITIONS = ValueType("text", _alternatives)
CLUSTER = ValueType("text", _cluster)
ADDRESS = ValueType("address", _address)
NAME = ValueType("name", _name)
FLAG = ValueType("true | false", _flag, lambda value: str(value).lower())
LIST = listed(_word)
NAMES = ValueType("list", _names, ", ".join)
VARIABLE_NAMES = ValueType("list", _variable_names, ", ".join)
PATHS = listed(_line)
ENVIRONMENT = ValueType("mapping", _environment, _show_pairs)
AMOUNTS = ValueType("mapping", _amounts, _show_pairs)
FREE_FORM = ValueType("mapping", _free_form, _show_pairs)
COMMAND = ValueType("command", _words, shlex.join)
OPTIONS = ValueType("list", _options, shlex.join)
SPAN = ValueType("MIN:MAX", _span, lambda span: f"{span[0]}:{span[1]}")
BY_ROLE = ValueType("text", _by_role, _show_pairs)
SCRIPT = ValueType("shell", _script, lambda script: "; ".join(script.splitlines()))
SIZE_OR_SHARE = ValueType(
    "size or share", _size_or_share, lambda v: str(v) if isinstance(v, float) else units.exact_size(v)
)
