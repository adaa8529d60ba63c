"""The user's Dask configuration, as far as the host side needs it. It is read with no Dask."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from ibstack.core.errors import InputError
from ibstack.core.run.dashboard_link import LINK_KEY, LINK_VARIABLE
from ibstack.core.settings.dask_keys import DaskConfig, dotted
from ibstack.core.settings.spec import Spec


def _files() -> Iterator[Path]:
    """The strongest first."""
    root, named = os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"), os.environ.get("DASK_CONFIG")
    for place in map(Path, filter(None, [named, Path.home() / ".config/dask", Path(sys.prefix, "etc/dask"), root])):
        if os.path.isfile(place):
            yield place
        else:
            files = sorted(place.glob("*.*"), reverse=True)
            yield from (file for file in files if file.suffix.lower() in (".yaml", ".yml", ".json"))


def _read(file: Path) -> DaskConfig:
    hint = "correct it, or move it away: Dask cannot start with it."
    try:
        content = yaml.safe_load(file.read_bytes())
    except OSError:  # Dask passes over it too.
        return {}
    except yaml.YAMLError as error:
        raise InputError(f"Dask's configuration file {file} is not valid YAML.", hint, excerpt=str(error)) from None
    if not isinstance(content, dict | None):
        raise InputError(f"Dask's configuration file {file} holds no `key: value` lines.", hint)
    return dotted(content or {})


def check_dask_files() -> None:
    """A damaged one would end every job as it imports Dask."""
    for file in _files():
        _read(file)


def link_template(spec: Spec) -> str:
    """distributed.dashboard.link: the run's, else the variable's, else that of Dask's files. Empty if none sets it."""
    if template := dotted(spec.dask).get(LINK_KEY) or os.environ.get(LINK_VARIABLE):
        return str(template)
    for file in _files():
        with suppress(InputError):
            if template := _read(file).get(LINK_KEY):
                return str(template)
    return ""
