"""The variables and limits of a run's processes. Nothing comes from the user's shell or home."""

import os
import re
import resource
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ibstack.core.libraries import load_library
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.dask_keys import nanny_variables
from ibstack.core.variables import FROM_HOST_SOFTWARE

_FROM_SLURM = re.compile(r"SLURM.*|CUDA_VISIBLE_DEVICES|IBSTACK_JOB_STARTED|IBSTACK_HOST")
_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLIS")
_WORKER_DEFAULTS = {
    # Each task thread has one CPU, so libraries must not start more threads.
    **{f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS},
    # As Dask's nanny does: equal hashes on all workers, and freed memory given back.
    "PYTHONHASHSEED": "6640",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}


def job_variables(run: RunDirectory, role: str, scratch: Path | None) -> dict[str, str]:
    variables = {"IBSTACK_RUN": str(run.path)}
    if role == "agent":
        wanted = _WORKER_DEFAULTS | nanny_variables(run.record.spec.dask)
        variables |= {name: value for name, value in wanted.items() if value is not None}
    if scratch:
        before, after = _read(scratch / "environment.before"), _read(scratch / "environment")
        variables |= {
            name: value
            for name, value in after.items()
            if _FROM_SLURM.fullmatch(name) or (before.get(name) != value and not re.fullmatch(FROM_HOST_SOFTWARE, name))
        }
        variables |= {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
        variables |= _installing_into(scratch / "installed")
    return variables | run.record.spec.env


def _installing_into(folder: Path) -> dict[str, str]:
    """The image is read-only, so pip turns to the user's site folder. This one ends with the job."""
    Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(folder)})).mkdir(parents=True, exist_ok=True)
    return {"PYTHONUSERBASE": str(folder), "PYTHONNOUSERSITE": "", "PIP_USER": "1", "PIP_NO_CACHE_DIR": "1"}


def _read(dump: Path) -> dict[str, str]:
    entries = [os.fsdecode(entry).partition("=") for entry in dump.read_bytes().split(b"\0") if entry]
    return {name: value for name, _, value in entries}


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
