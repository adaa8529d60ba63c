"""Values for ibstack's bash scripts, in a form in which they stay text."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache

from ibstack.core.variables import SET_ASIDE
from ibstack.host.assets import asset

BashValue = str | int | bool | Sequence[str] | Mapping[str, str]


def assignments(values: Mapping[str, BashValue]) -> str:
    return "".join(f"{_assignment(name, value)}\n" for name, value in values.items())


def _assignment(name: str, value: BashValue) -> str:
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    if isinstance(value, str | int):
        return f"{name}={shlex.quote(str(value))}"
    if isinstance(value, Mapping):
        return f"declare -A {name}=({' '.join(f'[{shlex.quote(k)}]={shlex.quote(v)}' for k, v in value.items())})"
    return f"{name}=({shlex.join(value)})"


def safe_from_scripts(variables: Mapping[str, str]) -> dict[str, str]:
    """The scripts would overwrite a user's `run` or `node`. The runtime gives these their names back."""
    return {SET_ASIDE + name if name in _names_in_scripts() else name: value for name, value in variables.items()}


@cache
def _names_in_scripts() -> set[str]:
    scripts = "".join(file.read_text() for file in asset("slurm").iterdir())
    return set(re.findall(r"\$\{?#?([a-z][a-z_]*)", scripts))
