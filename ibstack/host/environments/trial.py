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
from ibstack.core.settings.spec import Spec
from ibstack.host.container.mounts import is_the_images
from ibstack.host.container.roles import role_command, role_variables
from ibstack.host.environments.location import PythonEnv

_SECONDS = 300
_SECOND_STACK = ("lib/libucp.so*", "lib/libibverbs.so*", "lib/python3*/site-packages/libucx/lib*/libucp*.so*")


def _freezing(environment: PythonEnv) -> str:
    command = f"ibstack build --from-env {shlex.quote(str(environment.prefix))}"
    return f"`{command}` puts its packages in an image; then leave python_env out."


def check_files(environment: PythonEnv, spec: Spec) -> None:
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
    if not spec.has_image:
        return
    if base := next(filter(is_the_images, environment.interpreter_prefixes), None):
        raise InputError(
            f"the environment {prefix} runs on the host's own Python, in {base}, which needs the host's libraries.",
            _freezing(environment),
        )
    if spec.uses_ucx and (library := next((file for name in _SECOND_STACK for file in prefix.glob(name)), None)):
        raise InputError(
            f"the environment {prefix} has a {library.name} of its own, which would shadow the image's.",
            f"{_freezing(environment)} Or use --protocol tls, which has no RDMA.",
        )


def run_trial(run: RunDirectory) -> dict[str, str]:
    """Returns the versions that the run's roles would have."""
    spec = run.record.spec
    subject = f"the environment {spec.python_env or sys.prefix}"
    environment = PythonEnv(Path(spec.python_env or sys.prefix))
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
        raise InputError(f"{subject} did not import Dask in {_SECONDS} s.", _freezing(environment)) from None
    last_line = answer.stdout.strip().rpartition("\n")[2]
    trial = decode(Trial, json.loads(last_line)) if last_line.startswith('{"problem"') else Trial("broken")
    if not trial.problem:
        return trial.versions

    said = trial.detail or "\n".join(answer.stderr.strip().splitlines()[-3:])
    if spec.has_image and not spec.python_env:
        hint = f"give it another Dask: `ibstack build --from {shlex.quote(spec.image)} --dask VERSION`."
        raise InputError(f"this ibstack does not run on the Dask of image {spec.image}.", hint, excerpt=said)
    oldest = f"distributed>={dotted_release(OLDEST_DASK)}"
    if trial.problem == "missing":
        missing = trial.detail.split()
        packages = dict.fromkeys(
            oldest if name in ("dask", "distributed") else name.replace("_", "-") for name in missing
        )
        raise InputError(f"{subject} has no {missing[0]}.", f"run `{environment.install_command(*packages)}`.")
    if trial.problem == "unfit":
        in_range = f"{oldest},<={dotted_release(NEWEST_TESTED_DASK)}.99"
        raise InputError(f"{subject} has {trial.detail}.", f"run `{environment.install_command(in_range)}`.")
    if not spec.has_image:
        raise InputError(f"ibstack does not run on {subject}.", "it needs Python 3.11 or later.", excerpt=said)
    raise InputError(f"{subject} does not run in the image.", _freezing(environment), excerpt=said)
