"""From the layers of settings to one Spec, remembering where each value came from."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ibstack.core.errors import InputError, suggest
from ibstack.core.records import decode
from ibstack.core.settings import value_types
from ibstack.core.settings.conflict_rules import conflicts, option_name
from ibstack.core.settings.pools import set_keys
from ibstack.core.settings.schema import Key, value_of
from ibstack.core.settings.spec import KEYS, PLAIN_SLURM_KEYS, SETTINGS_FORMAT, Spec
from ibstack.core.units import normalise_word
from ibstack.host.relay import confinement
from ibstack.host.settings import yaml_file

PROJECT_FILE = Path("ibstack.yaml")
FIXED_BY_SITE = ("trusted_keys", "require_authentication")
_SECTIONS = {path.partition(".")[0] for path in KEYS if "." in path}
_ACCUMULATING = ("bind", "image_stores", "pass_env")
_MAPPINGS = [path for path, key in KEYS.items() if key.kind.name == "mapping"]
# A site's file cannot know the user, so these may have parts such as $USER. scratch is expanded on the node.
_HOST_PATHS = ("image", "python_env", "runs_dir", "bind", "preload", "image_stores", "trusted_keys")
_VARIABLE_PART = re.compile(r"(?<![^/:])\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})(?![^/:])")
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
    "python": "python_env",
    "conda_env": "python_env",
    "binds": "bind",
    "mem": "memory_per_worker",
    "nodes": "workers",
    "gpus": "gpus_per_node",
    "death_timeout": "startup_timeout",
    "extra_options": "slurm.options",
    "sbatch_options": "slurm.options",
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


def _read_files(config: Path | None) -> list[_File]:
    """The site's, the user's and the project's. One that was named has to exist."""
    named_site = os.environ.get("IBSTACK_SITE_CONFIG")
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "ibstack/config.yaml")
    site, nothing = Path(named_site or "/etc/ibstack/config.yaml"), _File({}, {}, None)
    return [
        _read_file(site) if named_site or os.path.exists(site) else nothing,
        _read_file(user) if os.path.exists(user) else nothing,
        _read_file(config or PROJECT_FILE, is_found=not config) if config or os.path.exists(PROJECT_FILE) else nothing,
    ]


def load(
    overrides: Mapping[str, Any] | None = None,
    config: Path | None = None,
    profile: str | None = None,
    origin: str = "argument",
    *,
    defaults: Mapping[str, Any] | None = None,
    unset: Collection[str] = (),
    like: Layer | None = None,
) -> Settings:
    """`defaults` lie under all the files, and `unset` are keys that only the overrides may set.

    `like` takes the place of all files and variables, but for what the site has fixed.
    """
    site, user, project = files = _read_files(config)
    # Sites tell users to export these. ibstack takes them in, so that it plans for the right partition.
    slurm = {f"slurm.{key}": f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos", "reservation")}
    image = _from_variables({"image": "IBSTACK_IMAGE"})
    sources = [
        _File(_convert(defaults or {}, origin), {}, None),
        _from_variables({"slurm.cluster": "SLURM_CLUSTERS"}),
        _from_variables(slurm | {"slurm.cluster": "SBATCH_CLUSTERS"}),
        site,
        user,
        image,
        project,
        _File(_convert(overrides or {}, origin), {}, profile),
    ]
    if like is not None:
        fixed = {key: site.layer[key] for key in FIXED_BY_SITE if site.layer.get(key, (None,))[0]}
        if "pools" in like:  # As mappings, so that flags can change single keys.
            pools, place = like["pools"]
            like = like | {"pools": ({name: set_keys(pool) for name, pool in pools.items()}, place)}
        sources = [_File(like | fixed, {}, None), sources[-1]]
    # A profile beats what is weaker than the place that asks for it.
    asker = next((source for source in reversed(sources) if source.profile), None)
    layers: list[Layer] = []
    for source in sources:
        if source is asker and source.profile:
            layers += _profile_layers(files, source.profile)
        layers.append(source.layer)
    _keep_site_keys(site.layer, layers)
    layers[-1] = layers[-1] | _fixed_by_kernel(layers[1:] if like is None else layers)
    *weaker, given = layers
    return _resolve([*({key: entry for key, entry in layer.items() if key not in unset} for layer in weaker), given])


def _keep_site_keys(site: Layer, layers: list[Layer]) -> None:
    for key in FIXED_BY_SITE:
        required, site_place = site.get(key, ((), ""))
        for value, place in (layer[key] for layer in layers if required and key in layer):
            if value != required:
                raise InputError(f"{place}: {key} is fixed by the site ({site_place}).", "remove your own.")


def _fixed_by_kernel(layers: list[Layer]) -> Layer:
    """A kernel under `contain` has this process work for it on the host, and must not get out that way."""
    if not (limits := confinement()):
        return {}
    commands = {path: value_of(Spec(slurm=limits), path) for path in KEYS if path.endswith("_command")}
    fixed = commands | {"contain": True, "here": False, "scheduler.where": "job"}
    for key, (value, place) in {key: layer[key] for layer in layers for key in fixed if key in layer}.items():
        if value != fixed[key]:
            raise InputError(f"{place}: {key} cannot be changed from a kernel under `contain`.", "remove it.")
    return {key: (value, "the kernel's contain") for key, value in fixed.items()}


def profile_names() -> list[str]:
    return sorted({name for file in _read_files(None) for name in file.profiles})


def check(values: Mapping[str, Any], origin: str) -> Spec:
    """These settings alone, with no file under them."""
    return _resolve([_convert(values, origin)], expand=False).spec


def merge_settings(*mappings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from Python as one mapping by dotted keys, with each laid over those before it as a file would be."""
    result: dict[str, Any] = {}
    for key, _, value in (entry for mapping in mappings for entry in _entries(mapping)):
        if key in _ACCUMULATING and key in result:
            value = [*result[key], *(value if isinstance(value, list | tuple) else [value])]
        result[key] = _merged(result.get(key), dict(value) if isinstance(value, _Entry) else value)
    return result


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as sections."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (result.setdefault(section, {}) if section else result)[name] = value
    return result


def _from_variables(names: Mapping[str, str]) -> _File:
    layers = (
        _convert({key: os.environ[name]}, f"${name}") for key, name in names.items() if os.environ.get(name, "").strip()
    )
    return _File({key: entry for layer in layers for key, entry in layer.items()}, {}, None)


def normal(key: str) -> str:
    return re.sub(r"[-\s]+", "_", normalise_word(key))


def _read_file(path: Path, *, is_found: bool = False) -> _File:
    """Settings can run commands, so a file that nobody has named must be the user's own."""
    content = yaml_file.load(path, must_be_own=is_found)
    written = _by_normal_name(content)
    special = {name: content.pop(written[name]) for name in ("format", "profile", "profiles") if name in written}
    if special.get("format") not in (None, str(SETTINGS_FORMAT)):
        raise InputError(
            f"{path} has format {special['format']}, and this ibstack reads {SETTINGS_FORMAT}.", "upgrade ibstack."
        )
    profiles = special.get("profiles") or {}
    if not isinstance(profiles, dict) or not all(isinstance(body, dict | None) for body in profiles.values()):
        raise InputError(f"{path}: profiles must hold a mapping of settings under each name.", "indent each one.")
    layers = {name: _convert(profiles[key] or {}, str(path)) for name, key in _by_normal_name(profiles).items()}
    chosen = special.get("profile")
    if not isinstance(chosen, str | None):
        raise InputError(f"{path}: profile must name one profile.", "define them under `profiles:`.")
    return _File(_convert(content, str(path)), layers, chosen)


def _by_normal_name(content: Mapping[str, Any]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key in content:
        if keys.setdefault(normal(key), key) is not key:
            raise yaml_file.duplicate(key, keys[normal(key)])
    return keys


def _profile_layers(files: list[_File], name: str) -> list[Layer]:
    layers = [file.profiles[normal(name)] for file in files if normal(name) in file.profiles]
    if not layers:
        known = sorted({known for file in files for known in file.profiles})
        raise InputError(f"there is no profile {name}.", suggest(name, known, "profiles"))
    return [{key: (value, f"{place} (profile {name})") for key, (value, place) in layer.items()} for layer in layers]


class _Entry(dict[str, Any]):
    """One entry of a mapping, written with a dotted key."""


def _entries(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """The dotted key, the key as written, and the value."""
    for written, value in content.items():
        path = prefix + normal(written)
        if path in _SECTIONS and isinstance(value, Mapping | None):
            yield from _entries(value or {}, f"{path}.")
        elif holder := next((key for key in _MAPPINGS if path.startswith(f"{key}.")), None):
            # env.NAME: what follows the setting keeps its spelling.
            yield holder, written, _Entry({written.split(".", holder.count(".") + 1 - prefix.count("."))[-1]: value})
        else:
            yield f"slurm.{path}" if path in PLAIN_SLURM_KEYS else path, written, value


def _convert(content: Mapping[str, Any], origin: str) -> Layer:
    layer: Layer = {}
    seen: dict[str, str] = {}
    for path, written, raw in _entries(content):
        place = getattr(written, "place", "") or origin
        if path not in KEYS:
            raise _unknown_key(path, place)
        if not isinstance(raw, _Entry):
            if path in seen:
                raise yaml_file.duplicate(written, seen[path])
            seen[path] = written
        key = KEYS[path]
        if path == "cpu_constraint" and raw == "":
            layer[path] = "none", place
            continue
        if _resets_to_default(raw, key):
            layer[path] = key.default, place
            continue
        try:
            if not _is_empty(raw, key.kind):
                layer[path] = _merged(layer.get(path, (None,))[0], key.kind.read(raw)), place
        except InputError as error:
            raise InputError(f"{place}: {path}: {error.message}", error.hint) from None
    return _with_cluster_as_a_setting(layer)


def _with_cluster_as_a_setting(layer: Layer) -> Layer:
    """sbatch is not the only command that has to know it."""
    options, place = layer.get("slurm.options", ((), ""))
    named = [option for option in options if option_name(option) in ("--clusters", "--cluster", "-M")]
    if not named or "slurm.cluster" in layer:
        return layer
    cluster = _convert({"slurm.cluster": named[-1].removeprefix(option_name(named[-1])).lstrip("=")}, place)
    return layer | cluster | {"slurm.options": (tuple(o for o in options if o not in named), place)}


def _resets_to_default(raw: Any, key: Key) -> bool:
    """Empty quotes for text, and auto for what ibstack can work out, undo what a weaker layer has set."""
    word = normalise_word(raw) if isinstance(raw, str) else None
    if word == "auto":
        return bool(key.unset) and (
            key.kind.name in ("number", "size", "time", "true | false") or key.path == "interface"
        )
    return word == "" and (key.kind.name in ("text", "shell") or key.path == "python_env") and not key.default


def _is_empty(raw: Any, kind: value_types.ValueType) -> bool:
    if isinstance(raw, value_types.Text) and raw.place:
        return not raw.strip() or (raw.plain and raw == "None" and "none" not in kind.name)
    if isinstance(raw, str) and not raw.strip():  # most likely an unset shell variable
        raise InputError("the value is empty.", "give one, or leave the option out.")
    return raw is None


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


def _expanded(path: str, origin: str) -> str:
    """Only a whole part of a path can be a variable, and a path that exists as written stays."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(name := match[1] or match[2]):
            raise InputError(f"{origin}: {path} needs ${name}, which is not set.", "set it, or write the path in full.")
        return os.environ[name]

    return path if os.path.exists(path) else _VARIABLE_PART.sub(value, path)


def _drop_outdated_sizes(layer: Layer, values: dict[str, Any], origins: dict[str, str]) -> None:
    """--adapt and a GPU profile set aside the sizes of a weaker layer that they leave no room for."""
    outdated = []
    if "adapt" in layer and "workers" in values:
        least, most = layer["adapt"][0]
        if not least <= values["workers"] <= most:
            outdated.append("workers")
    if layer.get("gpus_per_node", (None,))[0] and "workers_per_node" in values and "cpu_workers" not in values | layer:
        outdated.append("workers_per_node")
    for key in outdated:
        del values[key], origins[key]


def _resolve(layers: list[Layer], *, expand: bool = True) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer in layers:
        _drop_outdated_sizes(layer, values, origins)
        for key, (value, place) in layer.items():
            earlier = values.get(key)
            adds = earlier and (key in _ACCUMULATING or (isinstance(earlier, dict) and isinstance(value, dict)))
            values[key] = (
                tuple(dict.fromkeys(earlier + value)) if earlier and key in _ACCUMULATING else _merged(earlier, value)
            )
            origins[key] = f"{origins[key]}; {place}" if adds else place
    for key in (key for key in _HOST_PATHS if expand and values.get(key)):
        origin, paths = f"{origins[key]}: {key}", values[key]
        values[key] = _expanded(paths, origin) if isinstance(paths, str) else tuple(_expanded(p, origin) for p in paths)
    if "preload" in values:
        values["preload"] = tuple(map(os.path.expanduser, values["preload"]))
    if values.get("here"):
        values.setdefault("workers", 0)  # The planner fills the allocation.
    if "gpus_per_node" in values:
        values.setdefault("workers", values["gpus_per_node"])
    if "gpus_per_node" in values or any("gpus_per_node" in pool for pool in values.get("pools", {}).values()):
        values.setdefault("image", "cuda")
    if "adapt" in values and "workers" not in origins:
        values["workers"] = values["adapt"][0]
    spec = decode(Spec, nested(values))
    if conflict := next(conflicts(spec), None):
        named = " and ".join(f"{key} ({origins.get(key, 'default')})" for key in conflict.keys)
        raise InputError(f"{named}: {conflict.message}", conflict.hint)
    return Settings(spec, origins)
