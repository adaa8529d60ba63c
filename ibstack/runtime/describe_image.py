"""Runs at the end of a build: writes the image's manifest, and prints it as a label."""

from __future__ import annotations

import platform
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

from ibstack._version import __version__
from ibstack.core.files import read_json, read_line, write_json
from ibstack.core.manifest import IMAGE_PREFIX, MANIFEST_FILE, MANIFEST_LABEL, Manifest
from ibstack.core.rundir import RUN_FORMAT
from ibstack.runtime import ucx_library

_HEADLINE = ("dask", "distributed", "numpy", "pandas", "pyarrow", "cloudpickle", "msgpack", "tornado")


def installed_packages() -> dict[str, dict[str, str]]:
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}\\n"]
    try:
        apt = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    except FileNotFoundError:
        apt = []
    conda = [read_json(path) for path in IMAGE_PREFIX.glob("conda-meta/*.json")]
    lists = {
        "apt": {name: version for name, _, version in (line.partition(" ") for line in apt)},
        "conda": {record["name"]: record["version"] for record in conda},
        "pip": {package.name.lower().replace("_", "-"): package.version for package in distributions()},
    }
    return {source: dict(sorted(packages.items())) for source, packages in lists.items()}


def describe(flavour: str, recipe: str) -> Manifest:
    packages = installed_packages()
    versions = {"ibstack": __version__, "python": platform.python_version(), "ucx": ucx_library.version()}
    versions["rdma-core"] = packages["conda"]["rdma-core"]
    versions |= {name: packages["pip"][name] for name in _HEADLINE}
    return Manifest(
        flavour=flavour,
        architecture=platform.machine(),
        recipe=recipe,
        run_formats=(RUN_FORMAT,),
        versions=versions,
        transports=tuple(ucx_library.modules()),
        packages=packages,
    )


if __name__ == "__main__":
    manifest = describe(sys.argv[1], read_line(Path(sys.argv[2])))
    write_json(MANIFEST_FILE, asdict(manifest), mode=0o644)
    print(MANIFEST_LABEL, manifest.to_label())
