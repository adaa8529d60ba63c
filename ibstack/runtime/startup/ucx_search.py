"""Chooses the UCX of a process that has RDMA ports. UCX and its verbs libraries always come from one place.

Run as a program, it tries one choice: a library that has been loaded cannot be taken back.
"""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ibstack.comm import libucp
from ibstack.core.environments import dotted_release, release_of
from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ucx_policy import UcxPolicy, needs_rdma
from ibstack.core.libraries import IMAGE_PREFIX, SPARE_UCX, UCX_FOLDER, has_verbs_stack, load_library, own_module
from ibstack.core.manifest import is_in_image
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup import ucx_library

NO_UCX = "no UCX can be used"
_SYSTEM = ""
"""In the place of a folder: wherever the loader looks, which a prologue's `module load ucx` can add to."""
_OLDEST_FOR_UCXX = (1, 19)
_TRIAL_SECONDS = 120


def with_usable_ucx(policy: UcxPolicy) -> UcxPolicy:
    """Chooses the UCX of this process and its children. If none can be used, returns the policy without its ports."""
    if not policy.ports or UCX_FOLDER in os.environ:
        return policy
    if is_in_image() and not _environments_folder(policy.spec):
        return policy  # The build has tested the image's, so a fault in it is an error of the preflight.
    oldest = dotted_release(_OLDEST_FOR_UCXX if policy.spec.protocol == "ucx" else libucp.API_VERSION)
    obstacles = []
    for folder in _folders(policy.spec):
        if not (obstacle := _obstacle(folder, oldest, tuple(port.device for port in policy.ports))):
            os.environ[UCX_FOLDER] = folder
            return policy
        obstacles.append(f"{folder or 'the system'} {obstacle}")
    why = f"{NO_UCX}, as {' and '.join(obstacles)}"
    if needs_rdma(policy.spec):
        raise IbstackError(f"RDMA is required, but {why}.", how_to_get_ucx(policy.spec))
    return replace(policy, ports=(), why_no_rdma=why)


def how_to_get_ucx(spec: Spec) -> str:
    if folder := _environments_folder(spec):
        return f"run `conda install -p {Path(folder).parent} -c conda-forge 'ucx>=1.19'`."
    build = "run `ibstack build` once, and later runs borrow that image's UCX"
    if spec.has_image:
        return f"{build}."
    return f"{build}; or install conda-forge's ucx in your environment, or load a UCX module in the prologue."


def claim_ucx(policy: UcxPolicy) -> None:
    """Loads the chosen UCX before a user's import can load another. The loader reuses the first library of a name."""
    uses_ucxx = policy.spec.protocol == "ucx"
    if not policy.ports and not (uses_ucxx and is_in_image()):
        return
    is_spare = SPARE_UCX in os.environ and os.environ.get(UCX_FOLDER) == os.environ[SPARE_UCX]
    if is_spare or uses_ucxx or find_spec("libucx"):  # That is PyPI's wheel, which has no verbs.
        with suppress(OSError):  # The preflight reports it.
            load_library("libucp.so.0")
            load_library("libibverbs.so.1")
            os.environ["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"] = "1"


def _environments_folder(spec: Spec) -> str:
    """The lib folder of the roles' Python, if it holds a UCX or a libibverbs."""
    prefix = Path(sys.base_prefix)
    if prefix == IMAGE_PREFIX and spec.python_env:  # The launcher, which runs on the image's Python.
        prefix = Path(spec.python_env, "bin/python").resolve().parents[1]
    return str(prefix / "lib") if prefix != IMAGE_PREFIX and has_verbs_stack(prefix) else ""


def _folders(spec: Spec) -> list[str]:
    """The places to try, in order. An environment with its own libraries allows no other: its packages load those."""
    if own := _environments_folder(spec):
        return [own]
    if ucx_library.loaded_copies("libucs") or ucx_library.loaded_copies("libibverbs"):  # A client has imported MPI.
        return [_SYSTEM]
    spare = os.environ.get(SPARE_UCX, "")
    return [_SYSTEM, spare] if os.path.isdir(spare) else [_SYSTEM]


@cache
def _obstacle(folder: str, oldest: str, devices: tuple[str, ...]) -> str:
    if folder and not Path(folder, "libucp.so.0").exists():
        return "has verbs libraries and no UCX"
    command, variables = [*own_module(__name__), oldest, *devices], os.environ | {UCX_FOLDER: folder}
    try:
        trial = subprocess.run(
            command, cwd="/", env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "has one that hangs"
    if trial.returncode == 0:
        return ""
    return trial.stdout.decode(errors="replace").strip().rpartition("\n")[2] or "has one that crashes"


def _try_here(oldest: str, *devices: str) -> str:
    try:
        load_library("libucp.so.0")
    except OSError as error:
        return "has none" if str(error).startswith("libucp.so.0: cannot open") else f"has one that fails: {error}"
    if not ucx_library.version_at_least(*release_of(oldest)):
        return f"has {ucx_library.version()}, which is older than {oldest}"
    try:
        ucx_library.load_module("ib")
    except OSError as error:
        return f"has one without verbs: {error}"
    if unseen := set(devices) - set(ucx_library.verbs_devices()):
        return f"has a libibverbs that does not find {', '.join(sorted(unseen))}"
    return next((f"has one in which {mixed}" for mixed in ucx_library.mixed_stacks()), "")


if __name__ == "__main__":
    found = _try_here(*sys.argv[1:])
    print(found, flush=True)
    os._exit(1 if found else 0)
