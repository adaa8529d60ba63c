"""Whether this Python can be a client of a run."""

import platform
from importlib import metadata

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import RunRecord


def check_versions(record: RunRecord) -> None:
    """Tasks travel as pickled code, which only the same Python and the same Dask can be trusted to load."""
    hint = "run your script with `ibstack exec -- python SCRIPT`, or install the same versions."
    try:
        here = {name: metadata.version(name) for name in ("dask", "distributed")}
    except metadata.PackageNotFoundError as error:
        raise IbstackError(f"{error.name} is not installed in this Python.", hint) from error
    there = dict(record.versions)
    here["python"] = platform.python_version().rpartition(".")[0]
    there["python"] = there["python"].rpartition(".")[0]
    differences = [f"{name} {here[name]} here, {there[name]} there" for name in here if here[name] != there[name]]
    if differences:
        raise IbstackError(f"versions differ from those of run {record.name}: {'; '.join(differences)}.", hint)
