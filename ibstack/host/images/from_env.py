"""`build --from-env`: lists what an environment has installed, so that a build can install the same."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ibstack.core.environments import dotted_release
from ibstack.core.errors import InputError
from ibstack.core.files import read_json
from ibstack.core.libraries import IMAGE_PREFIX
from ibstack.host.environments.contents import conda_packages, path_entries, python_packages
from ibstack.host.environments.location import PythonEnv
from ibstack.host.images.conda_entries import DASK, STACK


@dataclass
class FrozenEnvironment:
    conda: list[str] = field(default_factory=list)
    """Match specs. Those of Python and Dask are here whoever installed them."""
    channels: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)
    """Exact requirements."""
    sources: list[tuple[str, Path]] = field(default_factory=list)
    """The version and the source of each package that was installed from this host."""
    names: list[str] = field(default_factory=list)
    """The names of all its Python packages."""
    activation: dict[str, bytes] = field(default_factory=dict)
    """The user's own scripts and variables, by their paths in the image's environment."""
    warnings: list[str] = field(default_factory=list)


def freeze(environment: PythonEnv) -> FrozenEnvironment:
    """Takes each package as it is, whatever the others declare. A local one is built from its source as that is now."""
    frozen = FrozenEnvironment()
    from_packages: set[str] = set()
    for package in conda_packages(environment):
        from_packages.update(package.files)
        if package.channel == "defaults":  # Anaconda's builds have other names than conda-forge's.
            frozen.conda.append(f"{package.name}=={package.version}")
        else:
            frozen.conda.append(f"{package.name}=={package.version}={package.build}")
        if package.channel not in frozen.channels:
            frozen.channels.append(package.channel)
    if not environment.is_conda:
        frozen.conda.append(f"python={dotted_release(environment.python_release)}")

    packages = [package for package in python_packages(environment) if package.name not in STACK]
    for found in packages:
        frozen.names.append(found.name)
        if found.name in DASK:
            frozen.conda.append(f"{found.name}=={found.version}")
        elif found.name.startswith("libucx-"):
            frozen.warnings.append(f"{found.name} is left out: its UCX has no verbs.")
        elif found.source and found.source.exists():
            frozen.sources.append((found.version, found.source))
        elif found.is_editable:
            raise InputError(
                f"the source of {found.name}, {found.source}, is gone.", "install it again, or uninstall it."
            )
        elif not found.by_conda:
            frozen.pip.append(f"{found.name} @ {found.address}" if found.address else f"{found.name}=={found.version}")

    sources = [package.source for package in packages if package.source]
    for folder in path_entries(environment):
        if not any(map(folder.is_relative_to, sources)):
            frozen.warnings.append(f"{folder} is on the environment's path, but is no package: add it with --project.")
    frozen.activation = _own_activation(environment.prefix, from_packages)
    if frozen.activation:
        frozen.warnings.append(
            "The image holds the environment's own variables and activation scripts, and whoever may read it sees them."
        )
    return frozen


def _own_activation(prefix: Path, from_packages: Collection[str]) -> dict[str, bytes]:
    """Packages bring theirs again. Paths into the environment become paths into the image's."""
    files = [file for folder in ("activate.d", "env_vars.d") for file in (prefix / "etc/conda" / folder).rglob("*")]
    names = (str(file.relative_to(prefix)) for file in files if file.is_file())
    own = {name: (prefix / name).read_bytes() for name in names if name not in from_packages}
    if variables := read_json(prefix / "conda-meta/state").get("env_vars"):
        # These are read in the order of their names, and `conda env config vars` beats the others.
        own["etc/conda/env_vars.d/zz-config-vars.json"] = json.dumps(variables, ensure_ascii=False).encode()
    old = re.escape(os.fsencode(prefix)) + rb"(?![\w.-])"
    return {name: re.sub(old, bytes(IMAGE_PREFIX), content) for name, content in own.items()}
