"""The variables of a run's processes, and the Python that they run on."""

import json
import os
import re
import sys
from pathlib import Path

from ibstack.core.libraries import IMAGE_PREFIX
from ibstack.core.manifest import RUNTIME_ALONE
from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Variables
from ibstack.core.settings.dask_keys import nanny_variables
from ibstack.core.variables import FROM_PROLOGUE
from ibstack.runtime.startup.activation import activate, lead_path, parse_dump

_FROM_SLURM = re.compile(r"SLURM.*|CUDA_VISIBLE_DEVICES|IBSTACK_JOB_STARTED|IBSTACK_HOST")
_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLIS")
_WORKER_DEFAULTS = {
    # Each task thread has one CPU, so libraries must not start more threads.
    **{f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS},
    # As Dask's nanny does: equal hashes on all workers, and freed memory given back.
    "PYTHONHASHSEED": "6640",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}
_NAMING_FILES = re.compile(r"SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|TMPDIR")


def enter_environment(run: RunDirectory, role: str, scratch: Path | None) -> str:
    """Each source beats those before it. Returns the Python to start."""
    spec, stored = run.record.spec, read_record(run.variables_file, Variables) or Variables()
    prefix = Path(spec.python_env or IMAGE_PREFIX)
    if role == "agent":
        wanted = _WORKER_DEFAULTS | nanny_variables(spec.dask)
        os.environ.update({name: value for name, value in wanted.items() if value is not None})
    shell = {} if role != "exec" else stored.shell if scratch else _callers_variables()
    from_host = stored.passed | shell
    os.environ.update({k: v for k, v in from_host.items() if not _NAMING_FILES.fullmatch(k) or os.path.exists(v)})
    if scratch:
        os.environ.update(_of_the_job(scratch))
    activate(prefix)
    os.environ.update(spec.env, IBSTACK_RUN=str(run.path))
    if spec.python_env:
        lead_path("PYTHONPATH", RUNTIME_ALONE)
    if scratch:
        _install_into(scratch / "installed", prefix)
    return str(prefix / "bin/python") if spec.python_env else sys.executable


def _callers_variables() -> dict[str, str]:
    if not (descriptor := os.environ.pop("IBSTACK_SHELL", "")):
        return {}
    with open(int(descriptor), "rb") as file:
        file.seek(0)
        return dict(json.load(file))


def _of_the_job(scratch: Path) -> dict[str, str]:
    """Slurm's, and what the prologue has set."""
    before, after = (parse_dump((scratch / name).read_bytes()) for name in ("environment.before", "environment"))
    for name in ("environment.before", "environment"):  # They hold all of the submitting shell's variables.
        (scratch / name).unlink()
    # A conda that the prologue has activated is the host's.
    outside = f"{after.get('CONDA_PREFIX') or chr(0)}/"
    changed = {k: v for k, v in after.items() if before.get(k) != v and not v.startswith(outside)}
    variables = {name: value for name, value in changed.items() if not re.fullmatch(FROM_PROLOGUE, name)}
    variables |= {name: value for name, value in after.items() if _FROM_SLURM.fullmatch(name)}
    return variables | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}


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
