"""How conda names packages, and which of them the image decides itself."""

import re
from collections.abc import Iterable
from typing import Any

# Anaconda's own channels are never used: the image is conda-forge's, and the two do not mix.
IMPLIED_CHANNELS = ("conda-forge", "defaults", "nodefaults")
DASK = ("dask", "dask-core", "distributed")
STACK = ("ucx", "ucx-proc", "rdma-core", "ibstack")
# The image's UCX needs these at least as new as it was built with. A newer one serves what was built for an older.
UNDER_THE_STACK = re.compile(
    r"_libgcc_mutex|_openmp_mutex|lib(gcc|stdcxx)(-ng)?|libgomp|libnl|libcap|libsystemd0|libudev1"
)
CONDA_LINE = re.compile(r"[\w.-]+=[\w.!+]+=[\w.]+|@EXPLICIT")


def conda_listing(lines: Iterable[str]) -> dict[str, Any]:
    entries: list[Any] = []
    for line in (line for line in lines if line != "@EXPLICIT"):
        stem = re.sub(r"(\.conda|\.tar\.bz2)(#.*)?$", "", line.rpartition("/")[2])
        name, version, build = stem.rsplit("-", 2) if "://" in line else [*line.split("="), "", ""][:3]
        entries.append(
            {"pip": [f"{name}=={version}"]} if build == "pypi_0" else f"{name}={version}={build}".rstrip("=")
        )
    return {"dependencies": entries}
