"""Runs scripts in the emulated guest, which has a Soft-RoCE device."""

import os
import subprocess
from pathlib import Path

from tests.lab.accounts import PATH, TOOLS, checkout_variables

SCRIPT = Path(__file__).with_name("rdma-guest.sh")
FOLDER = TOOLS / "guest"


def run_in_guest(script, seconds=900):
    """Returns the output of a bash script that runs as root. It can exchange files through /io."""
    (FOLDER / "io").mkdir(parents=True, exist_ok=True)
    exports = "".join(f"export {name}={value}\n" for name, value in (checkout_variables() | {"PATH": PATH}).items())
    (FOLDER / "script.sh").write_text(exports + script)
    variables = os.environ | {"GUEST_DIR": str(FOLDER), "GUEST_SECONDS": str(seconds), "GUEST_MIB": "6144"}
    result = subprocess.run(
        [SCRIPT, FOLDER / "script.sh"], env=variables, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
