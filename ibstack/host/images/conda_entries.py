"""How conda names packages, and which of them the image decides itself."""

import re
from collections.abc import Iterable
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


def conda_listing(lines: Iterable[str]) -> dict[str, Any]:
    """Turns the output of `conda list --export` or `--explicit` into the content of an environment.yml."""
    entries: list[Any] = []
    for line in lines:
        if line == "@EXPLICIT":
            continue
        if "://" in line:
            stem = re.sub(r"(\.conda|\.tar\.bz2)(#.*)?$", "", line.rpartition("/")[2])
            name, version, build = stem.rsplit("-", 2)
        else:
            name, _, rest = line.partition("=")
            version, _, build = rest.partition("=")
        if build == "pypi_0":
            entries.append({"pip": [f"{name}=={version}"]})
        else:
            entries.append(f"{name}={version}={build}".rstrip("="))
    return {"dependencies": entries}
