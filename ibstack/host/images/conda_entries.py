"""How conda names packages, and which of them the image decides itself."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# Anaconda's own channels are never used: the image is conda-forge's, and the two do not mix.
IMPLIED_CHANNELS = ("conda-forge", "defaults", "nodefaults")
DASK = ("dask", "dask-core", "distributed")
STACK = ("ucx", "ucx-proc", "rdma-core", "ibstack")
# The image's UCX needs these at least as new as it was built with. A newer one serves what was built for an older.
UNDER_THE_STACK = (
    "_libgcc_mutex",
    "_openmp_mutex",
    "libcap",
    "libgcc",
    "libgcc-ng",
    "libgomp",
    "libnl",
    "libstdcxx",
    "libstdcxx-ng",
    "libsystemd0",
    "libudev1",
)
CONDA_LINE = re.compile(r"[\w.-]+=[\w.!+]+=[\w.]+|@EXPLICIT")


def is_spec_file(file: Path, lines: Sequence[str]) -> bool:
    """One with a package on each line, as `conda create --file` takes and `conda list` writes."""
    if any(map(CONDA_LINE.fullmatch, lines[:3])):
        return True
    is_yaml = file.suffix in (".yml", ".yaml") or any(re.match(r"[\w-]+:(\s|$)|[-{]", line) for line in lines)
    return bool(lines) and not is_yaml


def conda_listing(lines: Iterable[str]) -> dict[str, Any]:
    """Turns the lines of a spec file into the content of an environment.yml."""
    entries: list[Any] = []
    for line in lines:
        if line == "@EXPLICIT":
            continue
        if re.search(r"(\.conda|\.tar\.bz2)(#.*)?$", line):
            stem = re.sub(r"(\.conda|\.tar\.bz2)(#.*)?$", "", line.rpartition("/")[2])
            name, version, build = stem.rsplit("-", 2)
        elif CONDA_LINE.fullmatch(line):
            name, version, build = line.split("=")
        else:
            entries.append(line)
            continue
        if build == "pypi_0":
            entries.append({"pip": [f"{name}=={version}"]})
        else:
            entries.append(f"{name}={version}={build}")
    return {"dependencies": entries}
