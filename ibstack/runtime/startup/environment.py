"""The limits and UCX settings of a run's processes."""

import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ibstack.core.libraries import load_library


def raise_limits() -> None:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (hard, hard))


def set_ucx_variables(variables: Mapping[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith(("UCX_", "UCXPY_"))]:
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def without_home() -> Iterator[None]:
    home = os.environ.get("HOME")
    os.environ["HOME"] = "/nonexistent"
    try:
        yield
    finally:
        if home is None:
            del os.environ["HOME"]
        else:
            os.environ["HOME"] = home


def ignore_ucx_files() -> None:
    """UCX reads ucx.conf from the home and working folders when it loads, so load it away from both."""
    folder = os.getcwd()
    if os.path.exists("ucx.conf") or os.path.exists(os.path.expanduser("~/ucx.conf")):
        os.chdir("/")
        try:
            with without_home(), suppress(OSError):
                load_library("libucs.so.0")
        finally:
            os.chdir(folder)
