"""Runs at the end of a build: writes the image's manifest, and prints it as a label."""

import platform
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from ibstack._version import __version__
from ibstack.core.files import read_json, read_line
from ibstack.core.manifest import IMAGE_PREFIX, MANIFEST_FILE, MANIFEST_LABEL, BuildNote, Manifest, own_manifest
from ibstack.core.records import read_record, write_record
from ibstack.runtime.gpu.devices import offered_options
from ibstack.runtime.startup import ucx_library

_HEADLINE = ("dask", "distributed", "numpy", "pandas", "pyarrow", "cloudpickle", "msgpack", "tornado")
_OFED_PACKAGES = IMAGE_PREFIX / "etc/ofed-packages.txt"
# Earlier releases of distributed keep ucx:// for ucx-py, which is retired.
_FIRST_DASK_FOR_UCXX = (2025, 9)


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
    if _OFED_PACKAGES.exists():
        lists["ofed"] = dict(line.split() for line in read_line(_OFED_PACKAGES).splitlines())
    return {source: dict(sorted(packages.items())) for source, packages in lists.items()}


def ucxx_obstacle(pip: dict[str, str]) -> str:
    if not ucx_library.version_at_least(1, 19):
        return f"its UCX is {ucx_library.version()}, and ucxx needs 1.19 or later"
    if not any(name.startswith("distributed-ucxx") for name in pip):
        return f"the locked ucxx has no build for Python {platform.python_version()}"
    if tuple(map(int, pip["distributed"].split(".")[:2])) < _FIRST_DASK_FOR_UCXX:
        return f"its Dask is {pip['distributed']}, and distributed-ucxx serves ucx:// from 2025.9 on"
    return ""


def describe(flavour: str) -> Manifest:
    packages = installed_packages()
    versions = {"ibstack": __version__, "python": platform.python_version(), "ucx": ucx_library.version()}
    vendor = packages.get("ofed")
    versions["rdma-core"] = vendor["libibverbs1"] if vendor else packages["conda"]["rdma-core"]
    obstacle = ucxx_obstacle(packages["pip"])
    versions |= {name: packages["pip"][name] for name in _HEADLINE}
    return Manifest(
        flavour=flavour,
        architecture=platform.machine(),
        versions=versions,
        verbs_stack="vendor" if vendor else "rdma-core",
        unavailable_protocols={"ucx": obstacle} if obstacle else {},
        transports=tuple(ucx_library.modules()),
        gpu_options=offered_options(),
        packages=packages,
    )


if __name__ == "__main__":
    earlier, note = own_manifest(), read_record(Path(sys.argv[1], "containers/build.json"), BuildNote) or BuildNote()
    additions = tuple(dict.fromkeys(earlier.additions + note.additions))
    manifest = replace(
        describe(sys.argv[2] or earlier.flavour), recipe=note.recipe, parent=note.parent, additions=additions
    )
    write_record(MANIFEST_FILE, manifest, mode=0o644)
    print(MANIFEST_LABEL, manifest.to_label())
