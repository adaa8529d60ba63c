"""`build --from-env`: turns what an environment has installed into additions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ibstack.core.environments import dotted_release
from ibstack.core.errors import InputError
from ibstack.core.files import read_json
from ibstack.host.environments.contents import conda_packages, path_entries, python_packages
from ibstack.host.environments.location import PythonEnv
from ibstack.host.images.conda_entries import DASK, IMPLIED_CHANNELS, STACK

if TYPE_CHECKING:
    from ibstack.host.images.additions import Additions


def add_installed(additions: Additions, environment: PythonEnv) -> None:
    """Each package as it is, whatever the others declare. A local one is built from its source as that is now."""
    packages = [package for package in python_packages(environment) if package.name not in STACK]
    for package in conda_packages(environment):
        # Anaconda's builds have other names than conda-forge's.
        additions.add_conda(
            f"{package.name}=={package.version}" + f"={package.build}" * (package.channel != "defaults")
        )
    channels = dict.fromkeys(package.channel for package in conda_packages(environment))
    additions.append("channels.txt", (name for name in channels if name not in IMPLIED_CHANNELS))
    if not environment.is_conda:
        additions.add_conda(f"python={dotted_release(environment.python_release)}")
    for found in packages:
        if found.name in DASK:
            additions.add_conda(f"{found.name}=={found.version}")
        elif found.name.startswith("libucx-"):
            additions.warnings.append(f"{found.name} is left out: its UCX has no verbs.")
        elif found.source and found.source.exists():
            additions.append("sources.txt", [f"{found.version} {additions.local(found.source)}"])
        elif found.is_editable:
            raise InputError(
                f"the source of {found.name}, {found.source}, is gone.", "install it again, or uninstall it."
            )
        elif not found.by_conda:
            additions.append(
                "exact.txt",
                [f"{found.name} @ {found.address}" if found.address else f"{found.name}=={found.version}"],
            )
    additions.append("keep.txt", (found.name for found in packages))
    sources = [package.source for package in packages if package.source]
    for folder in path_entries(environment):
        if not any(map(folder.is_relative_to, sources)):
            additions.warnings.append(
                f"{folder} is on the environment's path, but is no package: add it with --project."
            )
    if names := read_json(environment.prefix / "conda-meta/state").get("env_vars"):
        additions.warnings.append(f"An image holds no variables, so set these under env: {', '.join(names)}.")
    additions.describe("from-env", environment.prefix.name)
