"""The `dask` setting as dotted keys, however it was nested."""

from collections.abc import Mapping
from typing import Any

DaskConfig = dict[str, Any]
"""Its keys are Dask's, and the user's own."""
LOGGING_KEYS = ("logging", "distributed.logging")


def dotted(nested: Mapping[str, Any]) -> DaskConfig:
    """Logging stays one value, since the dots in a logger's name are no levels of the configuration."""
    flat: DaskConfig = {}
    for path, value in _leaves(nested).items():
        key = ".".join(path)
        root = next((root for root in LOGGING_KEYS if key.startswith(f"{root}.")), None)
        if root:
            flat.setdefault(root, {})[key.removeprefix(f"{root}.")] = value
        else:
            flat[key] = value
    return flat


def _leaves(nested: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    leaves: dict[tuple[str, ...], Any] = {}
    is_dict_config = ".".join(prefix) in LOGGING_KEYS and "version" in nested
    for key, value in nested.items():
        path = (*prefix, str(key))
        opens = isinstance(value, Mapping) and value and not is_dict_config
        leaves |= _leaves(value, path) if opens else {path: dict(value) if value == {} else value}
    return leaves


def nanny_variables(nested: Mapping[str, Any]) -> dict[str, str | None]:
    """What a nanny would give its worker. None takes a default away."""
    roots = [f"distributed.nanny.{name}." for name in ("pre-spawn-environ", "pre_spawn_environ", "environ")]
    flat = dotted(nested)
    return {
        key.removeprefix(root): None if value is None else str(value)
        for root in roots
        for key, value in flat.items()
        if key.startswith(root)
    }
