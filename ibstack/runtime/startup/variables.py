"""The variables of a run's processes, and the Python that they run on."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ibstack.core.libraries import IMAGE_PREFIX, RUNTIME_ROOT
from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Variables
from ibstack.core.settings.dask_keys import nanny_variables
from ibstack.core.settings.spec import Spec
from ibstack.core.variables import SET_ASIDE, THREAD_COUNTS, Owner, without
from ibstack.runtime.startup.activation import activate, lead_path, parse_dump

_WORKER_DEFAULTS = {
    # Each task thread has one CPU, so libraries must not start more threads.
    **dict.fromkeys(THREAD_COUNTS, "1"),
    # As Dask's nanny does: equal hashes on all workers, and freed memory given back.
    "PYTHONHASHSEED": "6640",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}
# What these name may be missing on a node, or in an image.
_NAMING_FILES = (
    "CURL_CA_BUNDLE",
    "HOME",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
)


def enter_environment(run: RunDirectory, role: str, scratch: Path | None) -> str:
    """Each source beats those before it. Returns the Python to start."""
    spec, passed = run.record.spec, (read_record(run.variables_file, Variables) or Variables()).passed
    inherited = passed | _take_inherited(spec)
    os.environ.update({k: v for k, v in inherited.items() if k not in _NAMING_FILES or os.path.exists(v)})
    if role == "agent":
        _set_worker_variables(spec)
    if scratch:
        os.environ.update(TMPDIR=str(scratch), PYTHONUNBUFFERED="1")

    if spec.python_env:
        activate(Path(spec.python_env))
    elif spec.has_image:
        activate(IMAGE_PREFIX)
    else:
        lead_path("PATH", Path(sys.executable).parent)
    os.environ.update(spec.env, IBSTACK_RUN=str(run.path))
    lead_path("PYTHONPATH", RUNTIME_ROOT)
    if scratch and spec.has_image:
        _install_into(scratch / "installed", Path(spec.python_env or IMAGE_PREFIX))
    return f"{spec.python_env}/bin/python" if spec.python_env else sys.executable


def _take_inherited(spec: Spec) -> dict[str, str]:
    """Those of the job or the shell that has started this role. See slurm/container.sh."""
    descriptor, _, writer = os.environ.pop("IBSTACK_VARIABLES", "").partition(":")
    if not descriptor:
        return {}
    with open(int(descriptor), "rb") as pipe:
        variables = without(parse_dump(pipe.read()), Owner.NODE)
    for name in [name for name in variables if name.startswith(SET_ASIDE)]:
        variables.setdefault(name.removeprefix(SET_ASIDE), variables.pop(name))
    if spec.has_image:
        return without(variables, Owner.HOST_SOFTWARE, Owner.LOCALE)
    with suppress(ChildProcessError):  # With no container between them, the pipe's writer is this process's child.
        os.waitpid(int(writer), 0)
    os.environ.clear()
    return variables


def _set_worker_variables(spec: Spec) -> None:
    import dask.config

    configured = nanny_variables(dask.config.collect()) | nanny_variables(spec.dask)
    for name, value in _WORKER_DEFAULTS.items():
        if name not in configured:
            os.environ.setdefault(name, value)
    os.environ.update({name: value for name, value in configured.items() if value is not None})


def _install_into(folder: Path, prefix: Path) -> None:
    """Image and environment are read-only, so pip gets a folder that ends with the job."""
    library = max(
        path.parent.name for path in prefix.glob("lib/python3.*/site-packages") if not path.parent.is_symlink()
    )
    (packages := folder / "lib" / library / "site-packages").mkdir(parents=True)
    os.environ["PIP_NO_CACHE_DIR"] = "1"
    if (prefix / "pyvenv.cfg").exists():  # It has no user's site folder.
        os.environ["PIP_PREFIX"] = str(folder)
        lead_path("PYTHONPATH", packages)
    else:
        os.environ.update(PYTHONUSERBASE=str(folder), PYTHONNOUSERSITE="", PIP_USER="1")
