"""Conda writes its numpy over pip's, and leaves the rest of pip's files and byte code. This removes them.

Run it as `one_owner.py before FILE`, and once conda has finished, as `one_owner.py after FILE`.
"""

import json
import os
import shutil
import sys
from importlib.metadata import distributions
from importlib.util import cache_from_source
from pathlib import Path


def files_of_conda() -> set[str]:
    records = (json.loads(path.read_text()) for path in Path(sys.prefix, "conda-meta").glob("*.json"))
    return {os.path.join(sys.prefix, file) for record in records for file in record["files"]}


def files_of_pip() -> list[list[str]]:
    packages = ([os.path.abspath(file.locate()) for file in package.files or ()] for package in distributions())
    conda = files_of_conda()
    return [files for files in packages if conda.isdisjoint(files)]


def remove_leftovers(files: list[str], conda: set[str]) -> None:
    for file in files:
        if file.endswith(".py"):
            Path(cache_from_source(file)).unlink(missing_ok=True)
        if file not in conda:
            Path(file).unlink(missing_ok=True)
    for folder in sorted({parent for file in files for parent in Path(file).parents}, reverse=True):
        if folder.parent.name != "lib" and folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)


if sys.argv[1] == "before":
    packages = files_of_pip()
    Path(sys.argv[2]).write_text(json.dumps(packages))
    # micromamba keeps a dependency that pip has installed, even in a version that its dependent cannot use.
    for mark in (file for files in packages for file in files if file.endswith(".dist-info/INSTALLER")):
        Path(mark).write_text("ibstack\n")
else:
    owned = files_of_conda()
    for package in json.loads(Path(sys.argv[2]).read_text()):
        if not owned.isdisjoint(package):
            remove_leftovers(package, owned)
