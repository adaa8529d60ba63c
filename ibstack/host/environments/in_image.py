"""Finds the Python of an image that ibstack did not build."""

import shlex
import subprocess
from dataclasses import dataclass, replace

from ibstack.core.environments import OLDEST_PYTHON, dotted_release, release_of
from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.host.container.roles import container_command

# Apptainer skips an image's entry point, by which many put their environment on PATH.
_USUAL = "python python3 /opt/conda/bin/python /opt/*/bin/python /opt/*/envs/*/bin/python /venv/bin/python"
_SEARCH = 'code=$1; shift; for python in {}; do "$python" -s -c "$code" 2>/dev/null; done; echo searched'
# Python 2 must be able to read this too. It imports nothing from the working folder.
_DESCRIBE = """
import sys
sys.path[:] = filter(None, sys.path)
try:
    from importlib.metadata import version
    dask = version("distributed")
except ImportError:
    dask = "-"
print("python %d.%d.%d %s %s" % (sys.version_info[:3] + (dask, sys.executable)))
"""
_SECONDS = 600


@dataclass(frozen=True)
class ImagePython:
    version: str
    dask: str
    program: str

    @property
    def is_new_enough(self) -> bool:
        return release_of(self.version) >= OLDEST_PYTHON


def find_python(run: RunDirectory, named: str | None) -> ImagePython:
    """The named program, or else the first that has Dask."""
    image = run.record.spec.image
    found = _search(run, named)
    with_dask = [python for python in found if python.dask]
    if usable := next((python for python in with_dask if python.is_new_enough), None):
        return usable
    rebuild = f"build on it with `ibstack build --base {shlex.quote(image)}`, which adds Python and Dask"
    if not found:
        hint = f"if it has one elsewhere, name that with --python-env /PATH/bin/python. Or {rebuild}."
        raise InputError(f"the image {image} has no {named or 'Python'}.", hint)
    best = max(with_dask or found, key=lambda python: python.is_new_enough)
    if not best.is_new_enough:
        message = (
            f"the image {image} has Python {best.version}, and ibstack needs {dotted_release(OLDEST_PYTHON)} or later."
        )
        raise InputError(message, f"take a newer image, or {rebuild}.")
    hint = f"add `pip install distributed` to its recipe, or {rebuild}."
    raise InputError(f"the image {image} has no Dask in its Python, {best.program}.", hint)


def _search(run: RunDirectory, named: str | None) -> list[ImagePython]:
    script, image = _SEARCH.format(shlex.quote(named) if named else _USUAL), run.record.spec.image
    command = [*container_command(run), "/bin/sh", "-c", script, "sh", _DESCRIBE]
    hint = "it needs /bin/sh, and has to be built for this host's architecture. Try it with `apptainer exec`."
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"the image {image} did not start in {_SECONDS} s.", hint) from None
    lines = answer.stdout.splitlines()
    if "searched" not in lines:
        raise InputError(f"the image {image} does not start.", hint, excerpt=answer.stderr.strip())
    found = [ImagePython(*line.split(" ", 3)[1:]) for line in lines if line.startswith("python ")]
    return [replace(python, dask=python.dask.strip("-")) for python in found]
