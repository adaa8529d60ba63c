"""One person publishes, and everyone runs."""

import os
import shutil
from pathlib import Path

import pytest

from tests.images.people import make_keys
from tests.images.small import flip_a_bit, small_image
from tests.lab import accounts
from tests.lab.cluster import eventually

pytestmark = pytest.mark.slow

SINGULARITY = accounts.TOOLS / "singularityce/bin"
WHICH_IMAGE = 'answer(sorted(set(client.run(lambda: os.environ["APPTAINER_CONTAINER"]).values())))'


def publish(person, image, *options):
    words = ["images", "publish", image, "--store", person.folder / "store", "--name", "site", *options]
    person.folder.chmod(0o755)
    return Path(person.ibstack(*words).stdout.strip())


def use_store(person, store, more=""):
    person.write(".site.yaml", f"image: site\nimage_stores: {store}\nscratch: {person.folder}/.scratch\n{more}")


def test_a_signed_image_serves_other_accounts_and_a_republish_disturbs_no_run(alice, bob, lab):
    key, public = make_keys(alice, "site")
    first, carol, store = publish(alice, lab.image, "--key", key), lab.session(accounts.CAROL), alice.folder / "store"
    for person in (alice, bob, carol):
        use_store(person, store, f"trusted_keys: {public}")
    bob.submit("--workers", "1", "--copy-image")
    # Their containers start only after the name has moved.
    wait = ["--prologue", f"until [ -e {alice.folder}/moved ]; do sleep 0.2; done"]
    carol.ibstack("submit", *wait)
    alice.ibstack("submit", *wait)

    publish(alice, small_image(lab.folder))
    assert "your run" in alice.ibstack("images", "prune", "--store", store, "--older-than", "0").stdout
    alice.write("moved", "")
    eventually(lambda: carol.status()["workers"] == 1, 120)
    for person in (bob, carol):
        (copy,) = person.client(WHICH_IMAGE)
        assert copy.startswith(f"{person.folder}/.scratch/") and os.path.getsize(copy) == first.stat().st_size

    unsigned = carol.ibstack("submit", check=False)
    assert unsigned.returncode == 2 and "is not signed" in unsigned.stderr
    assert carol.ibstack("submit", "--trusted-keys", make_keys(carol, "own")[1], check=False).returncode == 2
    for person in (alice, bob, carol):
        person.ibstack("stop")
    eventually(lambda: not os.path.exists(copy))
    alice.ibstack("images", "prune", "--store", store, "--older-than", "0")
    assert not first.exists()


def bytes_read_by(person, *words):
    """A shell's count takes in its children's when they end."""
    script = '"$@" >/dev/null && grep rchar /proc/$$/io'
    return int(person.run("bash", "-c", script, "-", *words).stdout.split()[1])


def test_submit_hashes_an_image_once_and_still_finds_damage(alice, bob, lab):
    size = 2**27
    image = publish(alice, small_image(lab.folder, size))
    use_store(bob, alice.folder / "store")
    first, second = (bytes_read_by(bob, "ibstack", "submit", "--dry-run") for _ in range(2))
    assert first > size > second
    flip_a_bit(image, back=size // 2)
    result = bob.ibstack("submit", check=False)
    assert result.returncode == 2 and "is damaged: its hash is" in result.stderr
    assert lab.jobs() == []


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"architecture": "s390x"}, "is for s390x, and the nodes are"),
        # A Dask that has not been tested gets a trial, which this image cannot pass.
        ({"versions": {"python": "3.12.0", "dask": "2099.1.0"}}, "does not run on the Dask of image"),
        ({"format": 2}, "manifest of format 2"),
    ],
)
def test_an_image_that_cannot_run_is_refused_before_anything_is_queued(alice, lab, manifest, message):
    result = alice.ibstack("submit", "--image", small_image(lab.folder, **manifest), check=False)
    assert result.returncode == 2 and message in result.stderr
    assert (lab.jobs(), list(alice.folder.glob(".home/runs/*"))) == ([], [])


def test_the_architecture_that_counts_is_the_nodes_not_the_login_hosts(alice, lab):
    # The lab's nodes are all of one kind, so a wrapper changes what scontrol says.
    wrapper = alice.write("scontrol", '#!/bin/bash\nscontrol "$@" | sed "s/Arch=[^ ]*/Arch=s390x/"\n', 0o755)
    result = alice.ibstack("submit", "--set", f"slurm.control_command={wrapper}", check=False)
    assert result.returncode == 2 and "the nodes are s390x" in result.stderr


def test_the_main_job_on_singularityce(alice, lab):
    if not (SINGULARITY / "singularity").exists():
        accounts.unavailable("SingularityCE is not installed; scripts/test installs it")
    alice.variables["PATH"] = accounts.PATH.replace(f"{accounts.TOOLS}/apptainer/bin", str(SINGULARITY))
    # With no setuid part, this runtime unpacks the image for each container.
    alice.variables["SINGULARITY_TMPDIR"] = str(alice.folder)
    shutil.copytree(accounts.REPOSITORY / "examples", alice.folder / "examples")
    status = alice.submit("--workers", "4")
    assert f"apptainer=({SINGULARITY}/singularity " in Path(status["directory"], "slurm/settings.sh").read_text()
    bare = alice.run("singularity", "-q", "exec", lab.image, "python", "examples/scatter.py")
    assert bare.stdout == "Sum of 8 blocks: 28000000\n"
    code = "from distributed import Client; print(len(Client().nthreads()))"
    assert alice.ibstack("exec", "--", "python", "-c", code).stdout == "4\n"
    alice.ibstack("stop")
    # On a busy machine, removing the unpacked image can outlast stop's patience.
    assert [line for line in alice.ibstack("logs", "--errors").stdout.splitlines() if "CANCELLED" not in line] == []
    assert lab.jobs() == [] and list((alice.folder / ".scratch").iterdir()) == []
    assert list(alice.folder.glob("rootfs-*")) == []
