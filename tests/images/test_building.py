"""The default image, and what `ibstack build` does without building."""

import re
import shutil
import subprocess

import pytest

from ibstack.host.images.sif import Sif
from tests.images.people import APPTAINER
from tests.images.small import flip_a_bit, small_image
from tests.lab import accounts

LOCKS = accounts.REPOSITORY / "containers/cpu"


def test_the_image_is_small_and_older_runtimes_can_mount_it(image):
    assert image.stat().st_size < 400 * 10**6
    with image.open("rb") as file:
        file.seek(Sif.open(image).file_system.offset)
        superblock = file.read(22)
    gzip = 1
    assert (superblock[:4], superblock[20]) == (b"hsqs", gzip)


def test_the_manifest_lists_exactly_the_locked_packages(carol, image):
    manifest = carol.manifest(image)
    conda = dict(re.findall(r"(?m)^([^#=]+?)=([^=]+)=", (LOCKS / "conda-x86_64.lock").read_text().partition("\n")[2]))
    pip = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (LOCKS / "pip.lock").read_text()))
    assert manifest["packages"]["conda"] == conda
    from_elsewhere = {"ibstack", *conda}
    assert {k: v for k, v in manifest["packages"]["pip"].items() if k in pip or k not in from_elsewhere} == pip
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}\\n"]
    debian = carol.run("apptainer", "-q", "exec", image, *query).stdout.splitlines()
    assert manifest["packages"]["apt"] == dict(map(str.split, debian))
    assert {"ib", "ib_mlx5", "rdmacm"} <= set(manifest["transports"]) and manifest["unavailable_protocols"] == {}


def test_a_rebuild_with_nothing_changed_does_nothing(alice, image):
    if accounts.READY_IMAGE:
        pytest.skip("IBSTACK_TEST_IMAGE was built from other sources")
    alice.images("publish", image, "--name", "default")
    path = alice.path("images", "path")
    # With no runtime on the PATH, a build could not even start.
    program, bare = alice.run("which", "ibstack").stdout.strip(), {"PATH": "/usr/bin:/bin"}
    for words in ([], ["--python", "3.12"], ["--name", "another"]):
        result = alice.run(program, "build", *words, env=bare)
        assert (result.stdout.strip(), result.stderr.startswith("Up to date")) == (str(path), True)
    assert not (alice.home / "logs").exists()
    for words in (["--force"], ["--python", "3.13"]):
        assert "neither apptainer" in alice.run(program, "build", *words, env=bare, check=False).stderr
    flip_a_bit(path)
    assert "neither apptainer" in alice.run(program, "build", env=bare, check=False).stderr


@pytest.mark.parametrize(
    ("folder", "pattern", "harm", "message"),
    [
        ("lib/ucx", "libuct_ib.so*", "rm", "UCX's ib module does not load"),
        ("lib/ucx", "libuct_ib_mlx5.so*", "rm", "UCX's ib_mlx5 module does not load"),
        ("lib/ucx", "libuct_rdmacm.so*", "truncate -s 9", "UCX's rdmacm module does not load"),
        ("lib/libibverbs", "libmlx5*", "rm", "the mlx5 provider of libibverbs does not load"),
        ("etc/libibverbs.d", "mlx5.driver", "rm", "the mlx5 provider of libibverbs does not load"),
    ],
)
def test_the_images_test_fails_without_a_working_verbs_module(carol, image, folder, pattern, harm, message):
    carol.run("apptainer", "-q", "exec", "--bind", carol.folder, image, "cp", "-a", f"/opt/ibstack/{folder}", "copy")
    test = ["apptainer", "-q", "test", "--bind", f"copy:/opt/ibstack/{folder}", image]
    if pattern == "libuct_ib.so*":
        assert "loads with" in carol.run(*test).stdout
    carol.shell(f"{harm} copy/{pattern}")
    result = carol.run(*test, check=False)
    assert result.returncode == 1 and f"ERROR: {message}" in result.stderr


def test_labels_come_from_spython_where_the_file_keeps_no_copy(carol, image):
    copy = shutil.copy(image, carol.folder / "old.sif")
    subprocess.run([APPTAINER, "sif", "del", "2", copy], check=True)
    assert Sif.open(copy).labels() is None
    assert carol.manifest(copy) == carol.manifest(image)


def test_print_shows_the_definition_and_builds_nothing(alice, place):
    shown = alice.ibstack(
        "build", "--print", "--base", "docker://registry.invalid/debian:12", "--python", "3.13"
    ).stdout
    assert shown.startswith("Bootstrap: docker\nFrom: registry.invalid/debian:12\n")
    assert "install.sh cpu 3.13\n" in shown and "%test" in shown
    assert "install.sh cuda13\n" in alice.ibstack("build", "--print", "--cuda", "13").stdout
    assert "install.sh cuda12\n" in alice.ibstack("build", "--cuda", "--print").stdout
    parent = small_image(place)
    shown = alice.ibstack("build", "--print", "--from", parent, "--pip", "git+https://me:secret@host.invalid/x").stdout
    assert shown.startswith(f"# Adds pip git+https://host.invalid/x\nBootstrap: localimage\nFrom: {parent}\n")
    assert not alice.store.exists() and list(alice.scratch.iterdir()) == []


def test_bad_input_gets_one_error_before_any_build(alice, place):
    parent, notes = small_image(place), alice.write("notes.txt", "mine")
    for words, message in [
        (["--from", "absent", "--pip", "xarray"], "there is no image absent"),
        (["--from", small_image(place, architecture="s390x")], "is an image for s390x"),
        (["--from", parent, "--python", "3.13"], "cannot go with --python"),
        (["--python", "3.10"], "3.11 or later"),
        (["--dask", "2023.1.0"], "cannot run Dask 2023.1.0"),
        (["--cuda", "--dask", "2025.10.0"], "choose --rapids"),
        (["--rapids", "20.02"], "the GPU images are: cuda12"),
        (["--requirements", "absent.txt"], "absent.txt does not exist"),
        (["--environment", alice.write("notes.yml", "mine")], "notes.yml"),
        (["--project", "."], "no pyproject.toml"),
        (["--ofed", notes], "cannot unpack the bundle"),
        (["--base", "oci-archive:absent.tar"], "does not exist"),
        (["--name", "a/b"], "cannot name an image"),
        (["--output", "/etc/image.sif"], "cannot write to /etc"),
        (["--output", notes], "is not an image"),
    ]:
        assert message in alice.refused("build", *words)
    assert not alice.home.joinpath("logs").exists() and list(alice.scratch.iterdir()) == []
    assert notes.read_text() == "mine"
