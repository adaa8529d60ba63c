"""What workers take over from the calling Python: its environment, folders, variables and Dask configuration."""

import json
import os
import re
import site
import sys
from pathlib import Path
from typing import Any

import dask.config

from ibstack.core.libraries import IMAGE_PREFIX
from ibstack.core.manifest import MANIFEST_FILE
from ibstack.core.settings.dask_keys import DaskConfig, dotted
from ibstack.core.variables import NEVER_PASSED, matching
from ibstack.host.container.mounts import is_the_images

# These describe the caller's own host, job or run. Dask's come as configuration.
_NOT_INHERITED = (
    f"{NEVER_PASSED}|(DASK|SLURM|SBATCH|IBSTACK|LC)_.*|CUDA_VISIBLE_DEVICES|HOME|HOSTNAME|LANG|TMPDIR|XDG_RUNTIME_DIR"
    "|(SHELL|BASH)OPTS|PYTHONNOUSERSITE"
)
# Other sections are the client's own, and may hold tokens.
_CARRIED = re.compile(r"(distributed|array|dataframe|optimization|tokenize|logging)(\.|$)")
_DECIDED_BY_THE_RUN = re.compile(r"distributed\.(client\.|comm\.(tls|ucx|require.encryption|default.scheme)|logging)")


def callers_settings() -> dict[str, Any]:
    folders = _own_folders()
    searched = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), site.getusersitepackages()]
    on_path = [folder for folder in map(os.path.abspath, filter(None, searched)) if folder in folders]
    # What points into the image, the image sets again.
    own = [name for name, value in matching(os.environ, ["*"]).items() if not value.startswith(f"{IMAGE_PREFIX}/")]
    names = [name for name in own if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    return {
        "python_env": "" if Path(sys.prefix) == IMAGE_PREFIX else sys.prefix,
        "image": _own_image(),
        "bind": folders,
        "env": {"PYTHONPATH": os.pathsep.join(on_path)} if on_path else {},
        "pass_env": [name for name in names if not re.fullmatch(_NOT_INHERITED, name)],
        "dask": _changed_configuration(),
    }


def _own_image() -> str | None:
    if not MANIFEST_FILE.exists():
        return None
    return os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")


def _own_folders() -> list[str]:
    """Of its path, apart from the environment's."""
    prefixes = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix)]
    folders = [Path(os.path.abspath(entry)) for entry in sys.path if os.path.isdir(entry)]
    return [str(f) for f in folders if not is_the_images(f) and not any(map(f.is_relative_to, prefixes))]


def _changed_configuration() -> DaskConfig:
    defaults = {key.replace("_", "-"): value for key, value in dotted(dask.config.merge(*dask.config.defaults)).items()}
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
