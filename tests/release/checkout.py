"""The released commits' source and images, kept in the tools folder."""

import shutil
import subprocess

from tests.lab import accounts

RELEASES = ("b9b57df", "57a1cb2")


@accounts.one_process_at_a_time()
def released_variables(commit):
    """Under these, the `ibstack` command is the released one."""
    source = accounts.TOOLS / f"release-{commit}/source"
    if not (source / "tests").exists():  # the last to be unpacked
        archive = subprocess.run(["git", "archive", commit], cwd=accounts.REPOSITORY, capture_output=True, check=False)
        if archive.returncode:
            accounts.unavailable(f"this clone lacks commit {commit}; `git fetch --unshallow` brings it")
        source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(source)}


def released_image(commit):
    """Built by the released command."""
    variables, image = released_variables(commit), accounts.TOOLS / f"release-{commit}/image.sif"
    with accounts.one_process_at_a_time(f"release-{commit}"):
        if not image.exists():
            shutil.chown(image.parent, accounts.ALICE)
            accounts.as_user(accounts.ALICE, "ibstack", "build", "--output", image, env=variables)
    return image
