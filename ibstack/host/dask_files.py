"""The one key of the user's Dask configuration that the host side needs, read with no Dask."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import yaml

from ibstack.core.run.dashboard_link import LINK_KEY, LINK_VARIABLE
from ibstack.core.settings.dask_keys import dotted
from ibstack.core.settings.spec import Spec


def link_template(spec: Spec) -> str:
    """distributed.dashboard.link: the run's, else the variable's, else that of Dask's files. Empty if none sets it."""
    if template := dotted(spec.dask).get(LINK_KEY) or os.environ.get(LINK_VARIABLE):
        return str(template)
    root, named = os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"), os.environ.get("DASK_CONFIG")
    strongest_first = [named, Path.home() / ".config/dask", Path(sys.prefix, "etc/dask"), root]
    for place in map(Path, filter(None, strongest_first)):
        for file in [place] if os.path.isfile(place) else sorted(place.glob("*.*"), reverse=True):
            with suppress(OSError, yaml.YAMLError):
                content = yaml.safe_load(file.read_bytes()) if file.suffix in (".yaml", ".yml", ".json") else None
                if isinstance(content, dict) and (template := dotted(content).get(LINK_KEY)):
                    return str(template)
    return ""
