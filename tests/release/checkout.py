"""The released commit's source and image, kept in the tools folder."""

import shutil
import subprocess

from tests.lab import accounts

COMMIT = "b9b57dfe0ae745b7c3aaf581f25830fd3062c31f"
_FOLDER = accounts.TOOLS / f"release-{COMMIT[:7]}"


@accounts.one_process_at_a_time()
def released_variables():
    """Under these, the `ibstack` command is the released one, and no checkout is mounted over an image."""
    source = _FOLDER / "source"
    if not (source / "tests").exists():  # the last to be unpacked
        archive = subprocess.run(["git", "archive", COMMIT], cwd=accounts.REPOSITORY, capture_output=True, check=False)
        if archive.returncode:
            accounts.unavailable(f"this clone lacks commit {COMMIT[:7]}; `git fetch --unshallow` brings it")
        source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(source), "APPTAINER_BIND": ""}


def released_image():
    """Built by the released command, which does nothing if it is up to date."""
    variables, image = released_variables(), _FOLDER / "image.sif"
    with accounts.one_process_at_a_time():
        shutil.chown(_FOLDER, accounts.ALICE)
        accounts.as_user(accounts.ALICE, "ibstack", "build", "--output", image, env=variables)
    return image
