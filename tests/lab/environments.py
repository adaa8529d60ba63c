"""Users' own environments, made once with their real tools and kept in the tools folder."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from ibstack.host.images.micromamba import find_micromamba
from tests.lab import accounts

FOLDER = accounts.TOOLS / "environments"
EDITABLE = FOLDER / "ocean-tools"
_MANYLINUX = "libdl libgcc_s libpthread librt libstdc++ libutil"
_PYPROJECT = """
    [build-system]
    requires = ["flit_core"]
    build-backend = "flit_core.buildapi"
    [project]
    name = "oceantools"
    version = "0.3"
    description = "A user's own package"
"""


def _run(*words):
    accounts.finish(subprocess.run(list(map(str, words)), **accounts.CAPTURE), check=True)


def _once(name, make):
    prefix = FOLDER / name
    with accounts.one_process_at_a_time(name):
        if not (prefix / "made").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            make(prefix)
            (prefix / "made").touch()
    return prefix


def _conda(prefix, *packages):
    create = [find_micromamba(accounts.TOOLS), "create", "--yes", "--always-copy", "--prefix", prefix]
    _run(*create, "--override-channels", "--channel", "conda-forge", *packages)


def ocean():
    """The oldest Python and Dask: conda's, with an activation script and an editable package."""

    def make(prefix):
        _conda(prefix, "python=3.11", "distributed=2025.5.1", "numpy=1.26", "pip")
        EDITABLE.mkdir(exist_ok=True)
        (EDITABLE / "pyproject.toml").write_text(textwrap.dedent(_PYPROJECT))
        (EDITABLE / "oceantools.py").write_text("def double(x): return 2 * x\n")
        _run(prefix / "bin/python", "-m", "pip", "install", "--editable", EDITABLE, "tabulate==0.8.10")
        (prefix / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
        (prefix / "etc/conda/activate.d/tides.sh").write_text('echo activating; export TIDES="$CONDA_PREFIX/share"\n')

    return _once("ocean", make)


def cryptography_for_ocean():
    """A folder with what `pip install ibstack` would add, so that a program in ocean can submit a run."""
    pip = (ocean() / "bin/python", "-m", "pip")
    return _once("ocean-cryptography", lambda folder: _run(*pip, "install", "--target", folder, "cryptography"))


def bare():
    """Conda's Python 3.13, and nothing else."""
    return _once("bare", lambda prefix: _conda(prefix, "python=3.13"))


def by_uv():
    """The newest Python and Dask, with neither pip nor NumPy."""
    python = bare() / "bin/python"

    def make(prefix):
        _run(sys.executable, "-m", "uv", "venv", "--python", python, prefix)
        _run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "distributed")

    return _once("by-uv", make)


def on_system_python():
    """A virtual environment of /usr/bin/python3, with neither UCX nor cryptography."""

    def make(prefix):
        _run("/usr/bin/python3", "-m", "venv", "--without-pip", prefix)
        _run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "distributed", "numpy")

    return _once("system", make)


def mpi():
    """MPICH brings a UCX and an rdma-core into it."""
    return _once("mpi", lambda prefix: _conda(prefix, "python=3.12", "distributed", "numpy", "mpi4py", "mpich"))


def foreign_sandbox(name="foreign", *, with_python=True, with_dask=True):
    """An image that knows nothing of ibstack: this Debian's sh, env and python3, which is quicker than debootstrap."""
    library = next(on_system_python().glob("lib/python3.*"))

    def make(root):
        programs = [Path("/bin/sh"), Path("/usr/bin/env")]
        for folder in ("dev", "etc", "home", "proc", "sys", "tmp", "usr/bin", "usr/lib", "usr/lib64", "var/tmp"):
            (root / folder).mkdir(parents=True)
        for link in ("bin", "lib", "lib64"):
            (root / link).symlink_to(f"usr/{link}")
        for file in ("group", "hosts", "passwd", "resolv.conf"):
            (root / "etc" / file).touch()
        modules = []
        if with_python:
            programs.append(Path("/usr/bin/python3"))
            shutil.copytree(f"/usr/lib/{library.name}", root / "usr/lib" / library.name, symlinks=True)
            modules = [*Path("/usr/lib", library.name, "lib-dynload").glob("*.so")]
        if with_dask:
            shutil.copytree(library / "site-packages", root / "usr/lib/python3/dist-packages")
        # What wheels expect of any Linux.
        usual = [file for stem in _MANYLINUX.split() for file in Path("/usr/lib").glob(f"*/{stem}.so.[0-9]")]
        needed = subprocess.run(["ldd", *programs, *modules], **accounts.CAPTURE).stdout
        for file in {*programs, *usual, *map(Path, re.findall(r"(/\S+) \(0x", needed))}:
            (copy := root / file.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)

    return _once(name, make)


def with_ibstack(name="jobqueue-user", packages=("dask-jobqueue", "ipywidgets", "numpy", "pandas")):
    """Of somebody who has used dask-jobqueue, and has now installed this checkout's ibstack beside it."""
    python, stamp = bare() / "bin/python", os.environ.get("PYTEST_XDIST_TESTRUNUID", str(os.getpid()))

    def install(prefix, *words):
        _run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", *words, accounts.REPOSITORY)

    def make(prefix):
        _run(sys.executable, "-m", "uv", "venv", "--python", python, prefix)
        install(prefix, "bokeh", "distributed", *packages)
        (prefix / "stamp").write_text(stamp)

    prefix = _once(name, make)
    with accounts.one_process_at_a_time(name):
        if (prefix / "stamp").read_text() != stamp and not accounts.READY_IMAGE:
            install(prefix, "--no-deps", "--force-reinstall")
            (prefix / "stamp").write_text(stamp)
    return prefix


def consumers():
    """Tools that make a cluster from the name of its class."""
    return with_ibstack("consumers", ("dask-labextension", "numpy", "prefect-dask"))
