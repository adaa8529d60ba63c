"""What workers take over from the calling Python: its environment, folders and Dask configuration."""

import json
import os
import re
import site
import sys
from pathlib import Path
from typing import Any

import dask.config

from ibstack.core.libraries import IMAGE_PREFIX, RUNTIME_ROOT
from ibstack.core.manifest import is_in_image
from ibstack.core.settings.dask_keys import DaskConfig, dotted
from ibstack.host import relay
from ibstack.host.container.mounts import is_image_folder

# Other sections are the client's own, and may hold tokens.
_CARRIED = re.compile(r"(distributed|array|dataframe|optimization|tokenize|logging)(\.|$)")
_DECIDED_BY_THE_RUN = re.compile(r"distributed\.(client\.|comm\.(tls|ucx|require.encryption|default.scheme)|logging)")


def callers_settings() -> dict[str, Any]:
    folders = _own_folders()
    searched = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), site.getusersitepackages()]
    on_path = [folder for folder in map(os.path.abspath, filter(None, searched)) if folder in folders]
    return {
        "python_env": "" if Path(sys.prefix) == IMAGE_PREFIX else sys.prefix,
        "image": _own_image(),
        "bind": folders,
        "env": {"PYTHONPATH": os.pathsep.join(on_path)} if on_path else {},
        "dask": _changed_configuration(),
    }


def _own_image() -> str | None:
    if not (is_in_image() or relay.is_available()):
        return None
    return os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")


def _own_folders() -> list[str]:
    """The folders on sys.path that belong neither to the environment nor to the image."""
    prefixes = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix)]
    folders = [Path(os.path.abspath(entry)) for entry in sys.path if os.path.isdir(entry)]
    if (RUNTIME_ROOT / "__main__.py").exists():  # It is another run's runtime, and the new run brings its own.
        prefixes.append(RUNTIME_ROOT)
    return [str(f) for f in folders if not is_image_folder(f) and not any(map(f.is_relative_to, prefixes))]


def _changed_configuration() -> DaskConfig:
    defaults = {key.replace("_", "-"): value for key, value in dotted(dask.config.merge(*dask.config.defaults)).items()}
    # Jobs get the shell's variables anyway. They may hold tokens, and these settings are stored.
    defaults |= {key.replace("_", "-"): value for key, value in dotted(dask.config.collect_env()).items()}
    changed = {}
    for key, value in dotted(dask.config.config).items():
        is_carried = _CARRIED.match(key) and not _DECIDED_BY_THE_RUN.match(key)
        if is_carried and value != defaults.get(key.replace("_", "-"), ()) and _is_plain(value):
            changed[key] = value
    return changed


def _is_plain(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
