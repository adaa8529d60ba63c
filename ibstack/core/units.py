"""Counts, sizes and times as people write them. Text that can be read two ways is refused."""

import math
import re
import unicodedata
from fractions import Fraction

from ibstack.core.errors import InputError

MIB = 2**20
GIB = 2**30

_GROUPED = re.compile(r"[1-9]\d{0,2}([,_ '\u2019])\d{3}(\1\d{3})*")
_DECIMAL = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
# Read as Slurm's default unit, MiB, a number this large would be 64 TiB: it can only be bytes.
_SURELY_BYTES = 2**26


def normalise_word(text: str) -> str:
    """Plain spaces and digits. A superscript or a fraction stays, so that 10² is not read as 102."""
    plain = (c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in text[:200])
    return "".join(plain).strip().lower() + text[200:]


def _ungrouped(number: str) -> str:
    return re.sub(r"\D", "", number) if _GROUPED.fullmatch(number) else number


def parse_count(text: str) -> int:
    number = _ungrouped(normalise_word(text).removeprefix("+"))
    if re.fullmatch(r"\d{1,3}\.\d{3}", number):
        whole = number.replace(".", "")
        raise InputError(f"{text!r} can be read as {whole} or as {float(number):g}.", "write digits only.")
    match = re.fullmatch(r"(-?\d{1,18})(\.0{1,2})?", number)
    if not match:
        raise InputError(f"{text!r} is not a whole number.", "write digits only, such as 2000.")
    return int(match[1])


def parse_size(text: str) -> int:
    """Bytes. GB is decimal and GiB binary; a bare G is binary, as in Slurm."""
    match = re.fullmatch(r"([\d.,_ '\u2019]+(?:e\+?\d{1,2})?) *([a-z]*)", normalise_word(text))
    if not match or (match[2] and match[2] not in _SIZE_UNITS):
        raise InputError(f"{text!r} is not a size.", "write a number and a unit, such as 2GB or 1.5GiB.")
    number, unit = match[1].strip(), match[2]
    factor = _SIZE_UNITS.get(unit, 1)
    # 2,000 MB can only be thousands, but 1,500 GB may be one and a half.
    if number.count(",") == 1 and (factor > MIB or not _GROUPED.fullmatch(number)):
        suffix = re.sub(r"[^A-Za-z]", "", text)
        raise InputError(
            f"the comma in {text!r} can be read two ways.",
            f"write {number.replace(',', '.')}{suffix} or {number.replace(',', '')}{suffix}.",
        )
    number = _ungrouped(number)
    if not re.fullmatch(_DECIMAL + r"(e\+?\d+)?", number):
        raise InputError(f"{text!r} is not a size.", "write a number and a unit, such as 2GB or 1.5GiB.")
    if not unit and re.fullmatch(r"[\d.]*\.\d*[1-9]\d*", number):
        raise InputError(f"{text!r} has no unit.", f"write {number}GB or {number}GiB.")
    size = int(Fraction(number) * factor)
    if not unit and 0 < size < _SURELY_BYTES:
        raise InputError(
            f"{text!r} has no unit: Slurm would read MiB, and Dask bytes.", f"write {number}MiB or {number}GB."
        )
    return size


def parse_duration(text: str) -> int:
    """Seconds, from 90m, 1h30m, or Slurm's H:M:S, D-H, D-H:M and D-H:M:S."""
    typed = normalise_word(text)
    if typed == "0":
        return 0
    if re.fullmatch(_DECIMAL, typed):
        raise InputError(
            f"{text!r} has no unit: Slurm would read minutes, and Dask seconds.",
            f"write {typed}h, {typed}m or {typed}s.",
        )
    if match := re.fullmatch(r"(\d{1,9}):(\d\d?)", typed):
        first, second = int(match[1]), int(match[2])
        raise InputError(
            f"{text!r} can be hours and minutes, or as in Slurm minutes and seconds.",
            f"write {first}h{second}m or {first}m{second}s.",
        )
    if re.fullmatch(r"\d{1,9}:\d\d?:\d\d?|\d{1,9}-\d\d?(:\d\d?){0,2}", typed):
        return slurm_seconds(typed) or 0
    part = rf"({_DECIMAL}) *([a-z]+) *"
    parts = re.findall(part, typed) if len(typed) < 100 and re.fullmatch(f"(?:{part})+", typed) else []
    factors = [_TIME_UNITS.get(unit, 0) for _, unit in parts]
    if not parts or 0 in factors or len(set(factors)) < len(factors):
        raise InputError(f"{text!r} is not a time.", "write it like 90m, 1h30m, 12:00:00 or 1-12.")
    return math.ceil(sum(Fraction(number) * _TIME_UNITS[unit] for number, unit in parts))


def slurm_seconds(text: str) -> int | None:
    """A time by Slurm's own rules, or None for UNLIMITED and the like."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        return None
    days, dash, clock = text.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    factors = (3600, 60, 1) if dash or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(field * factor for field, factor in zip(fields, factors, strict=False))


def slurm_bytes(text: str) -> int | None:
    """A size by Slurm's own rules: binary, and MiB where there is no unit."""
    match = re.fullmatch(rf"({_DECIMAL})(?:([kmgtp])b?)?", text.lower())
    return int(Fraction(match[1]) * _SIZE_UNITS[match[2] or "m"]) if match else None


def slurm_time(seconds: int) -> str:
    days, minutes = divmod(math.ceil(seconds / 60), 1440)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock


def format_duration(seconds: float) -> str:
    rest, text = round(seconds), ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def format_hours(seconds: float) -> str:
    return f"{seconds / 3600:,.0f}" if seconds >= 360_000 else f"{round(seconds / 3600, 4):.3g}"


def format_size(size: float) -> str:
    for unit, factor in (("TiB", 2**40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if size >= factor:
            return f"{size / factor:.4g} {unit}"
    return f"{size:.0f} B"


def exact_size(size: int) -> str:
    """The shortest text that parse_size reads back as this very size."""
    units = ("TB", "TiB", "GB", "GiB", "MB", "MiB", "kB", "KiB", "B")
    factors = {unit: _SIZE_UNITS[unit.lower()] for unit in units}
    return min((f"{size // f}{unit}" for unit, f in factors.items() if size % f == 0), key=len)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
