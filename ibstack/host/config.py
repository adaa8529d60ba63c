"""From the layers of settings to one Spec, remembering where each value came from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ibstack.core.errors import InputError, suggest
from ibstack.core.settings import kinds
from ibstack.core.settings.rules import conflicts
from ibstack.core.settings.schema import from_dict
from ibstack.core.settings.spec import KEYS, PLAIN_SLURM_KEYS, SETTINGS_FORMAT, Spec
from ibstack.host import yaml_file

PROJECT_FILE = Path("ibstack.yaml")
_SECTIONS = {path.partition(".")[0] for path in KEYS if "." in path}
_ACCUMULATING = ("bind", "image_stores")
_NAMES_ELSEWHERE = {
    "walltime": "time",
    "queue": "slurm.partition",
    "project": "slurm.account",
    "cores": "threads",
    "nthreads": "threads",
    "processes": "workers_per_node",
    "n_workers": "workers",
    "memory": "memory_per_worker",
    "memory_limit": "memory_per_worker",
    "local_directory": "scratch",
    "log_directory": "runs_dir",
    "job_extra_directives": "slurm.options",
    "job_script_prologue": "prologue",
    "environment": "env",
}

Layer = dict[str, tuple[Any, str]]
"""Value and place, by dotted key."""


@dataclass(frozen=True)
class Settings:
    spec: Spec
    origins: dict[str, str]


@dataclass(frozen=True)
class _File:
    layer: Layer
    profiles: dict[str, Layer]
    profile: str | None


def settings_files(config: Path | None) -> list[Path]:
    """Weakest first. A file that was named has to exist."""
    named_site = os.environ.get("IBSTACK_SITE_CONFIG")
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "ibstack/config.yaml")
    candidates = [(Path(named_site or "/etc/ibstack/config.yaml"), named_site), (user, None)]
    return [path for path, named in (*candidates, (config or PROJECT_FILE, config)) if named or os.path.exists(path)]


def load(
    overrides: Mapping[str, Any] | None = None,
    config: Path | None = None,
    profile: str | None = None,
    origin: str = "argument",
) -> Settings:
    files = [_read_file(path) for path in settings_files(config)]
    layers = [_from_slurm_variables(), *(file.layer for file in files)]
    # A profile beats what is weaker than the place that asks for it.
    askers = [(index + 1, file.profile) for index, file in enumerate(files) if file.profile]
    for position, name in [(len(layers), profile)] if profile else askers[-1:]:
        layers[position:position] = _profile_layers(files, name)
    layers.append(_convert(overrides or {}, origin))
    return _resolve(layers)


def _from_slurm_variables() -> Layer:
    """Sites tell users to export these. ibstack takes them in, so that it plans for the right partition."""
    names = {f"slurm.{key}": f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos", "reservation")}
    return {key: (os.environ[name], f"${name}") for key, name in names.items() if os.environ.get(name)}


def _normal(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lower())


def _read_file(path: Path) -> _File:
    content = yaml_file.load(path)
    special = {_normal(k): content.pop(k) for k in list(content) if _normal(k) in ("format", "profile", "profiles")}
    if special.get("format") not in (None, str(SETTINGS_FORMAT)):
        raise InputError(
            f"{path} has format {special['format']}, and this ibstack reads {SETTINGS_FORMAT}.",
            "upgrade ibstack.",
        )
    profiles = special.get("profiles") or {}
    if not isinstance(profiles, dict) or not all(isinstance(body, dict | None) for body in profiles.values()):
        raise InputError(f"{path}: profiles must hold a mapping of settings under each name.", "indent each one.")
    layers = {_normal(name): _convert(body or {}, str(path)) for name, body in profiles.items()}
    chosen = special.get("profile")
    return _File(_convert(content, str(path)), layers, kinds.WORD.read(chosen) if chosen else None)


def _profile_layers(files: list[_File], name: str) -> list[Layer]:
    layers = [file.profiles[_normal(name)] for file in files if _normal(name) in file.profiles]
    if not layers:
        known = sorted({known for file in files for known in file.profiles})
        raise InputError(f"there is no profile {name}.", suggest(name, known, "profiles"))
    return [{key: (value, f"{place} (profile {name})") for key, (value, place) in layer.items()} for layer in layers]


def _entries(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """The dotted key, the key as written, and the value."""
    for written, value in content.items():
        path = prefix + _normal(written)
        if path in _SECTIONS and isinstance(value, Mapping | None):
            yield from _entries(value or {}, f"{path}.")
        else:
            yield f"slurm.{path}" if path in PLAIN_SLURM_KEYS else path, written, value


def _convert(content: Mapping[str, Any], origin: str) -> Layer:
    layer: Layer = {}
    seen: dict[str, str] = {}
    for path, written, raw in _entries(content):
        place = getattr(written, "place", "") or origin
        if path not in KEYS:
            raise _unknown_key(path, place)
        if path in seen:
            raise yaml_file.duplicate(written, seen[path])
        seen[path] = written
        if raw is None or (isinstance(raw, str) and not raw.strip()):
            continue
        try:
            layer[path] = KEYS[path].kind.read(raw), place
        except InputError as error:
            raise InputError(f"{place}: {path}: {error.message}", error.hint) from None
    return layer


def _unknown_key(path: str, place: str) -> InputError:
    if path in _SECTIONS:
        example = next(key for key in KEYS if key.startswith(f"{path}.")).partition(".")[2]
        return InputError(f"{place}: {path} is a section, not a value.", f"write {path}: {{{example}: ...}}.")
    last = path.rpartition(".")[2]
    moved = _NAMES_ELSEWHERE.get(last) or next((key for key in KEYS if key.rpartition(".")[2] == last), None)
    hint = f"did you mean {moved}?" if moved else suggest(path, [*KEYS, *PLAIN_SLURM_KEYS, *_SECTIONS], "keys")
    if path == "jobqueue":
        hint = "this is a dask-jobqueue file: convert it with `ibstack init --from-jobqueue FILE`."
    elif not hint.startswith("did"):
        hint = "`ibstack config --all` lists the settings."
    return InputError(f"{place}: there is no setting {path}.", hint)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _resolve(layers: list[Layer]) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer in layers:
        for key, (value, place) in layer.items():
            earlier = values.get(key)
            adds = earlier and (key in _ACCUMULATING or (isinstance(earlier, dict) and isinstance(value, dict)))
            values[key] = (
                tuple(dict.fromkeys(earlier + value)) if earlier and key in _ACCUMULATING else _merged(earlier, value)
            )
            origins[key] = f"{origins[key]}; {place}" if adds else place
    if "gpus_per_node" in values:
        values.setdefault("protocol", "ucx")
        values.setdefault("workers", values["gpus_per_node"])
        values.setdefault("image", "cuda")
    if "adapt" in values and "workers" not in origins:
        values["workers"] = values["adapt"][0]

    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    spec = from_dict(Spec, nested)
    for conflict in conflicts(spec):
        named = " and ".join(f"{key} ({origins.get(key, 'default')})" for key in conflict.keys)
        raise InputError(f"{named}: {conflict.message}", conflict.hint)
    return Settings(spec, origins)
