"""The variables of a run's processes, and the Python that they run on."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ibstack.core.libraries import IMAGE_PREFIX, RUNTIME_ROOT, offer_spare_ucx
from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord, Variables
from ibstack.core.settings.dask_keys import nanny_variables
from ibstack.core.settings.spec import Spec
from ibstack.core.variables import SET_ASIDE, THREAD_COUNTS, Owner, without
from ibstack.runtime.startup.activation import activate, parse_dump, prepend_to_path, put_on_path

_WORKER_DEFAULTS = {
    # Each task thread has one CPU, so libraries must not start more threads.
    **dict.fromkeys(THREAD_COUNTS, "1"),
    # As Dask's nanny does: equal hashes on all workers, and freed memory given back.
    "PYTHONHASHSEED": "6640",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}
# The mpiexec of MPICH and Intel MPI would spread over the job's nodes through srun, which an image does not have.
_LOCAL_MPI = {
    "HYDRA_BOOTSTRAP": "fork",
    "HYDRA_RMK": "user",
    "I_MPI_HYDRA_BOOTSTRAP": "fork",
    "I_MPI_HYDRA_RMK": "user",
}
# Apptainer sets these in any image, so they are not the image's own.
_SET_BY_APPTAINER = ("HOME", "TERM", "TMPDIR")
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
    """Sets the role's variables, each source over those before it. Returns the Python to start."""
    record, spec = run.record, run.record.spec
    passed = (read_record(run.variables_file, Variables) or Variables()).passed
    inherited = passed | _take_inherited(spec)
    if record.is_foreign_image:  # As under `apptainer exec`, what its recipe sets beats the shell.
        recipes = without(os.environ, Owner.SLURM).keys() - {*passed, *_SET_BY_APPTAINER}
        inherited = {name: value for name, value in inherited.items() if name not in recipes}
        os.environ["PYTHONNOUSERSITE"] = "1"
    os.environ.update({k: v for k, v in inherited.items() if k not in _NAMING_FILES or os.path.exists(v)})
    if role == "agent":
        _set_worker_variables(spec)
    if scratch:
        os.environ.update(TMPDIR=str(scratch), PYTHONUNBUFFERED="1")
    is_a_step = bool(scratch) and "SLURM_STEP_ID" in os.environ
    if is_a_step:  # It holds the node's CPUs, for which a task's own srun would wait.
        os.environ.setdefault("SLURM_OVERLAP", "1")
    if spec.has_image or is_a_step:
        os.environ.update({name: value for name, value in _LOCAL_MPI.items() if name not in os.environ})

    if record.has_ibstack_image:
        prefix = Path(spec.python_env or IMAGE_PREFIX)
        python = f"{prefix}/bin/python"
    else:
        prefix, python = Path(sys.prefix), sys.executable
    if _needs_activation(record, prefix):
        activate(prefix)
    os.environ.update(spec.env, IBSTACK_RUN=str(run.path))
    put_on_path(Path(python))
    prepend_to_path("PYTHONPATH", RUNTIME_ROOT)
    offer_spare_ucx(record.spare_ucx)
    if scratch and spec.has_image:
        _install_into(scratch / "installed", prefix)
    return python


def _needs_activation(record: RunRecord, prefix: Path) -> bool:
    """An environment that is active in the job already stays as the prologue has left it."""
    is_environment = (prefix / "conda-meta").is_dir() or (prefix / "pyvenv.cfg").exists()
    if record.spec.has_image:
        return is_environment
    is_active = str(prefix) in (os.environ.get("CONDA_PREFIX"), os.environ.get("VIRTUAL_ENV"))
    is_on_path = str(prefix / "bin") in os.environ.get("PATH", "").split(os.pathsep)
    return bool(record.spec.python_env) and is_environment and not (is_active and is_on_path)


def _take_inherited(spec: Spec) -> dict[str, str]:
    """Reads the variables of the job or the shell that started this role. See slurm/container.sh."""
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
    library = f"python3.{sys.version_info.minor}"
    if prefix != Path(sys.prefix):
        found = prefix.glob("lib/python3.*/site-packages")
        library = max(path.parent.name for path in found if not path.parent.is_symlink())
    (packages := folder / "lib" / library / "site-packages").mkdir(parents=True)
    os.environ["PIP_NO_CACHE_DIR"] = "1"
    if (prefix / "pyvenv.cfg").exists():  # It has no user's site folder.
        os.environ["PIP_PREFIX"] = str(folder)
        prepend_to_path("PYTHONPATH", packages)
    else:
        os.environ.update(PYTHONUSERBASE=str(folder), PYTHONNOUSERSITE="", PIP_USER="1")
