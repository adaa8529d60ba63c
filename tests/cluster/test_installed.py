"""Installed outside the checkout. The other tests run the wheel that scripts/test installs; this one a git URL."""

import subprocess
import sys

import pytest

from ibstack import __version__
from tests.lab.accounts import ALICE, READY_IMAGE, REPOSITORY, as_user


@pytest.mark.slow
def test_an_install_from_a_git_url_builds_and_submits(alice, lab, tmp_path):
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=REPOSITORY)
    subprocess.run(
        f"tar -cT- --ignore-failed-read | tar -xC {tmp_path}", shell=True, input=files, cwd=REPOSITORY, check=True
    )
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm copy"
    subprocess.run(commit, shell=True, cwd=tmp_path, check=True)
    venv = alice.folder / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
    subprocess.run([*pip, f"git+file://{tmp_path}"], check=True)

    program, own_code = venv / "bin/ibstack", {"PYTHONPATH": ""}
    installed = [venv / "bin/python", "-c", "import importlib.metadata; print(importlib.metadata.version('ibstack'))"]
    assert alice.run(*installed, env=own_code).stdout.split() == [__version__]
    assert alice.run(program, "--version", env=own_code).stdout.split() == ["ibstack", __version__]
    if not READY_IMAGE:
        # The recipe is a hash of every file that a build uses, so this install has all that the wheel has.
        built = as_user(ALICE, program, "build", env=own_code)
        assert (built.stdout.strip(), "Up to date" in built.stderr) == (str(lab.image), True)
    assert "2 workers ready" in alice.run(program, "submit", "--workers", "2", "--wait", env=own_code).stdout
