"""Finds out, before anything is queued, whether the runtime works on a run's Python and Dask."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, OLDEST_PYTHON, Trial, dotted_release
from ibstack.core.errors import InputError
from ibstack.core.records import decode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord
from ibstack.host.container.mounts import is_image_folder
from ibstack.host.container.roles import role_command, role_variables
from ibstack.host.environments.location import PythonEnv, is_program

_SECONDS = 300


class UnfitForImage(InputError):
    """python_env may still run on the node itself."""


def _freezing(environment: PythonEnv) -> str:
    command = f"ibstack build --from-env {shlex.quote(str(environment.prefix))}"
    return f"`{command}` puts its packages in an image; then leave python_env out."


def check_files(environment: PythonEnv) -> None:
    prefix = environment.prefix
    if environment.python_release < OLDEST_PYTHON:
        oldest = dotted_release(OLDEST_PYTHON)
        fix = (
            f"run `{environment.install_command(f'python>={oldest}')}`."
            if environment.is_conda
            else "make it anew with that."
        )
        has = dotted_release(environment.python_release)
        raise InputError(f"the environment {prefix} has Python {has}, and ibstack needs {oldest} or later.", fix)


def needs_the_host(python_env: str) -> UnfitForImage | None:
    """The error for a python_env that runs on one of the host's system Pythons, which an ibstack image hides."""
    if is_program(python_env):
        hint = "make a virtual environment of it, and put that in an image with `ibstack build --from-env`."
        return UnfitForImage(f"{python_env} is one of the host's own Pythons.", hint)
    environment = PythonEnv(Path(python_env))
    if base := next(filter(is_image_folder, environment.interpreter_prefixes), None):
        return UnfitForImage(
            f"the environment {python_env} runs on the host's own Python, in {base}, which needs the host's libraries.",
            _freezing(environment),
        )
    return None


def run_trial(run: RunDirectory) -> dict[str, str]:
    """Returns the versions that the run's roles would have."""
    try:
        answer = subprocess.run(
            role_command(run, "diagnostics.trial"),
            env=role_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        hint = "see whether its file system is slow, and try again."
        raise InputError(f"{_subject(run.record)} did not import Dask in {_SECONDS} s.", hint) from None
    last_line = answer.stdout.strip().rpartition("\n")[2]
    trial = decode(Trial, json.loads(last_line)) if last_line.startswith('{"problem"') else Trial("broken")
    if trial.problem:
        raise _refusal(run.record, trial, trial.detail or "\n".join(answer.stderr.strip().splitlines()[-3:]))
    return trial.versions


def _environment(record: RunRecord) -> PythonEnv | None:
    reference = record.spec.python_env
    if reference:
        return None if is_program(reference) else PythonEnv(Path(reference))
    return None if record.spec.has_image else PythonEnv(Path(sys.prefix))


def _subject(record: RunRecord) -> str:
    if environment := _environment(record):
        return f"the environment {environment.prefix}"
    return f"the image {record.spec.image}" if record.spec.has_image else record.python


def _refusal(record: RunRecord, trial: Trial, said: str) -> InputError:
    spec, subject, environment = record.spec, _subject(record), _environment(record)
    if record.has_ibstack_image and not environment:
        hint = f"give it another Dask: `ibstack build --from {shlex.quote(spec.image)} --dask VERSION`."
        return InputError(f"this ibstack does not run on the Dask of image {spec.image}.", hint, excerpt=said)
    if environment and spec.has_image:
        # A foreign image may have another Python under the name that the environment links to.
        is_misled = record.is_foreign_image and needs_the_host(str(environment.prefix))
        if trial.problem == "broken" or is_misled:
            return UnfitForImage(f"{subject} does not run in the image.", _freezing(environment), excerpt=said)

    def install(*packages: str) -> str:
        if environment:
            return f"run `{environment.install_command(*packages)}`."
        if spec.has_image:
            command = shlex.join(["pip", "install", *packages])
            return (
                f"add `{command}` to its recipe, or build on it with `ibstack build --base {shlex.quote(spec.image)}`."
            )
        return f"run `{shlex.join([record.python, '-m', 'pip', 'install', *packages])}`."

    oldest = f"distributed>={dotted_release(OLDEST_DASK)}"
    if trial.problem == "missing":
        missing = trial.detail.split()
        packages = (oldest if name in ("dask", "distributed") else name.replace("_", "-") for name in missing)
        return InputError(f"{subject} has no {missing[0]}.", install(*dict.fromkeys(packages)))
    if trial.problem == "unfit":
        return InputError(
            f"{subject} has {trial.detail}.", install(f"{oldest},<={dotted_release(NEWEST_TESTED_DASK)}.99")
        )
    hint = f"it needs Python {dotted_release(OLDEST_PYTHON)} or later, in which `import distributed` works."
    return InputError(f"ibstack does not run on {subject}.", hint, excerpt=said)
