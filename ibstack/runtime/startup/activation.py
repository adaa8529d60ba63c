"""Does what activating an environment does, with no conda to call."""

import os
import shutil
import subprocess
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_json
from ibstack.core.libraries import IMAGE_PREFIX

# Whatever the scripts print must not mix with the variables.
_SOURCE_ALL = 'for script; do . "$script" >&2; done; exec /usr/bin/env -0'


def prepend_to_path(name: str, folder: Path) -> None:
    os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))


def put_on_path(python: Path) -> None:
    """Makes this the first Python on PATH. Folders that have no Python keep their place before it."""
    folders = list(filter(None, os.environ.get("PATH", "").split(os.pathsep)))
    has_python = (any(os.path.exists(f"{folder}/{name}") for name in ("python", "python3")) for folder in folders)
    place = next((index for index, found in enumerate(has_python) if found), len(folders))
    if folders[place : place + 1] != [str(python.parent)]:
        folders.insert(place, str(python.parent))
    os.environ["PATH"] = os.pathsep.join(folders)


def parse_dump(dump: bytes) -> dict[str, str]:
    """Reads the output of `env -0`."""
    entries = [os.fsdecode(entry).partition("=") for entry in dump.split(b"\0") if entry]
    return {name: value for name, _, value in entries}


def activate(prefix: Path) -> None:
    scripts = sorted(prefix.glob("etc/conda/activate.d/*.sh"))
    lists = sorted(prefix.glob("etc/conda/env_vars.d/*.json"))
    if prefix != IMAGE_PREFIX:
        prepend_to_path("PATH", prefix / "bin")
    elif not scripts and not lists:
        return
    if not (prefix / "conda-meta").is_dir():
        os.environ["VIRTUAL_ENV"] = str(prefix)
        return
    os.environ.update(CONDA_PREFIX=str(prefix), CONDA_DEFAULT_ENV=prefix.name)
    for variables in (*map(read_json, lists), read_json(prefix / "conda-meta/state").get("env_vars", {})):
        os.environ.update({name: str(value) for name, value in variables.items() if value != "***unset***"})
    if scripts:
        shell = shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin") or "/bin/sh"
        answer = subprocess.run(
            [shell, "-c", _SOURCE_ALL, "activate", *scripts], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
        if not answer.stdout:
            raise IbstackError(f"an activation script of {prefix} exits early.", "see etc/conda/activate.d in it.")
        os.environ.clear()
        os.environ.update(parse_dump(answer.stdout))
