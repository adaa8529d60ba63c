"""Finds out, before anything is queued, whether an environment can run in an image."""

import json
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, OLDEST_PYTHON, Trial, dotted_release
from ibstack.core.errors import InputError
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.records import decode
from ibstack.core.settings.spec import Spec
from ibstack.host.container.clients import client_environment
from ibstack.host.container.mounts import is_the_images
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


def try_in_image(environment: PythonEnv, spec: Spec, container: Sequence[str], image: Path) -> dict[str, str]:
    """Returns its versions."""
    needs = [
        "dask",
        "distributed",
        *["distributed_ucxx"] * (spec.protocol == "ucx"),
        *["dask_cuda"] * bool(spec.gpus_per_node),
    ]
    module = [IMAGE_PYTHON, "-I", "-m", "ibstack.runtime.diagnostics.trial", str(environment.prefix), spec.protocol]
    prefix, command = environment.prefix, [*container, "--pwd", "/", str(image), *module, *needs]
    try:
        answer = subprocess.run(
            command,
            env=client_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"the environment {prefix} did not import Dask in {_SECONDS} s.", _freezing(environment)
        ) from None
    last_line = answer.stdout.strip().rpartition("\n")[2]
    trial = decode(Trial, json.loads(last_line)) if last_line.startswith('{"problem"') else Trial("broken")
    in_range = f"distributed>={dotted_release(OLDEST_DASK)},<={dotted_release(NEWEST_TESTED_DASK)}.99"
    if trial.problem == "missing":
        package = (
            in_range.partition(",")[0] if trial.detail in ("dask", "distributed") else trial.detail.replace("_", "-")
        )
        raise InputError(
            f"the environment {prefix} has no {trial.detail}.", f"run `{environment.install_command(package)}`."
        )
    if trial.problem == "unfit":
        raise InputError(
            f"the environment {prefix} has {trial.detail}.", f"run `{environment.install_command(in_range)}`."
        )
    if trial.problem:
        said = trial.detail or "\n".join(answer.stderr.strip().splitlines()[-3:])
        raise InputError(f"the environment {prefix} does not run in the image.", _freezing(environment), excerpt=said)
    return trial.versions
