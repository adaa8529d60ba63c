"""`ibstack images`, with Alice publishing and Bob and Carol reading."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ibstack.host.images.integrity import file_hash
from tests.images.people import APPTAINER, make_keys
from tests.images.small import flip_a_bit, small_image
from tests.lab import accounts

LMOD = "/usr/share/lmod/lmod/init/bash"


@pytest.fixture
def store(alice):
    return alice.folder / "shared folder/images"


@pytest.fixture
def publish(alice, store, place):
    def publish(name="dask", *options, image=None):
        return alice.path("images", "publish", image or small_image(place), "--store", store, "--name", name, *options)

    return publish


def listing(person, store):
    return json.loads(person.images("list", "--store", store, "--json").stdout)


def age(path, days):
    then = time.time() - days * 86400
    os.utime(path, (then, then), follow_symlinks=False)


def test_a_published_image_is_readable_by_all_whatever_the_umask(alice, carol, store, place):
    source = small_image(place)
    alice.shell(f"umask 077; cp {source} mine.sif; ibstack images publish mine.sif --store '{store}' --name dask")
    search = {"IBSTACK_IMAGES": f"/absent::{store}"}
    path = carol.path("images", "path", "dask", env=search)
    assert path == store / f"sha256/{file_hash(source)}.sif"
    assert carol.run("sha256sum", path).stdout.startswith(path.stem)
    assert json.loads(carol.run("cat", store / "store.json").stdout) == {"format": 1}
    assert path.stat().st_mode & 0o222 == 0
    assert f"dask  {path.stem[:12]}" in carol.images(env=search).stdout
    assert "readable by everyone" in carol.images("inspect", f"sha256:{path.stem[:8]}", env=search).stdout
    assert "intact" in carol.images("verify", "dask", env=search).stdout
    for words in (["tag", "dask", "x"], ["remove", "dask"], ["publish", source]):
        assert "Permission denied" in carol.refused("images", *words, "--store", store, status=1)
    assert f"add --store {store}" in carol.refused("images", "remove", "dask", env=search)


def test_a_store_behind_a_closed_folder_is_pointed_out(alice, place):
    alice.shell("mkdir -m 700 private")
    result = alice.images("publish", small_image(place), "--store", "private/images")
    assert f"unable to enter {alice.folder}/private" in result.stderr
    assert (alice.folder / "private").stat().st_mode & 0o777 == 0o700


def test_the_users_own_store_is_searched_first(bob, store, publish, place):
    theirs, search = publish(), {"IBSTACK_IMAGES": str(store)}
    own = bob.path("images", "publish", small_image(place), "--name", "dask")
    assert bob.path("images", "path", "dask", env=search) == own
    bob.images("remove", "dask")
    assert not own.exists()
    bob.write("ibstack.yaml", f"image: dask\nimage_stores: ['{store}']")
    assert bob.path("images", "path") == theirs


def test_a_group_image_is_for_that_group_only(alice, bob, carol, store, publish):
    subprocess.run(["/usr/sbin/groupadd", "--force", "ibstack-team"], check=True)
    subprocess.run(["gpasswd", "--members", f"{alice.user},{bob.user}", "ibstack-team"], check=True)
    path = publish("private", "--group", "ibstack-team")
    assert bob.path("images", "path", "private", "--store", store) == path
    assert carol.run("cat", path, check=False).returncode == 1
    assert "only its group ibstack-team may read" in carol.refused("images", "path", "private", "--store", store)
    assert [(image["readers"], image["manifest"]) for image in listing(carol, store)] == [("group ibstack-team", None)]
    # The same bytes under a public name would open the private one too.
    assert "same readers" in alice.refused("images", "publish", path, "--store", store, "--name", "public")
    assert alice.path("images", "sign", "private", "--store", store, "--key", make_keys(alice, "key")[0]) != path
    assert {image["readers"] for image in listing(carol, store)} == {"group ibstack-team"}
    assert "not in the group" in alice.refused("images", "publish", path, "--name", "x", "--group", carol.user)


def test_republishing_moves_the_name_and_leaves_tags_and_the_old_image(alice, store, publish):
    old = publish()
    alice.images("tag", "dask", "dask:2026", "--store", store)
    inode = old.stat().st_ino
    assert publish(image=old) == old and old.stat().st_ino == inode
    new = publish()
    assert {image["path"]: image["names"] for image in listing(alice, store)} == {
        str(new): ["dask"],
        str(old): ["dask:2026"],
    }
    assert alice.path("images", "path", "dask:latest", "--store", store) == new
    moved = shutil.move(store, alice.folder / "moved")
    assert alice.path("images", "path", "dask:2026", "--store", moved) == moved / "sha256" / old.name


def test_publishers_at_once_all_succeed_and_a_reader_always_sees_a_whole_image(alice, bob, place):
    store = place / "common"
    store.mkdir()
    store.chmod(0o777)
    sources = [small_image(place, 2**24) for _ in range(3)]
    hashes = {file_hash(source) for source in sources}
    with ThreadPoolExecutor(6) as pool:
        jobs = [
            pool.submit(person.shell, f"umask 077; ibstack images publish {source} --store {store} --name dask")
            for source in sources
            for person in (alice, bob)
        ]
        while not all(job.done() for job in jobs):
            assert not (store / "dask.sif").is_symlink() or file_hash(store / "dask.sif") in hashes
        for job in jobs:
            job.result()
    assert {image["sha256"] for image in listing(bob, store)} == hashes
    assert "intact" in bob.images("verify", "dask", "--store", store).stdout
    assert list(store.rglob("*.part")) == []


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_publisher_killed_halfway_changes_nothing(alice, store, publish, place, signal):
    before, large = publish(), small_image(place, 2**28, sealed=False)
    alice.shell(f"""
        ibstack images publish {large} --store '{store}' --name dask &
        until compgen -G '{store}/sha256/.image*' >/dev/null; do kill -0 $! || exit 9; done
        kill -{signal} $!; ! wait $!
    """)
    assert [(image["names"], image["path"]) for image in listing(alice, store)] == [(["dask"], str(before))]
    leftovers = list(store.rglob("*.part"))
    assert len(leftovers) == (signal == "KILL")
    for leftover in leftovers:
        assert "may still be writing" in alice.images("prune", "--store", store).stdout
        age(leftover, 1)
        alice.images("prune", "--store", store)
        assert not leftover.exists()
    shutil.rmtree(large.parent)


def test_a_full_disk_changes_nothing(alice, store, publish, place):
    store.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=777", "small", store], check=True)
    try:
        before = publish()
        error = alice.refused(
            "images", "publish", small_image(place, 2**21), "--store", store, "--name", "dask", status=1
        )
        assert "No space left" in error and "prune" in error
        assert alice.path("images", "path", "dask", "--store", store) == before
        assert list(store.rglob("*.part")) == []
        # Pruning is the way out, so it has to work with no space at all.
        subprocess.run(["dd", "if=/dev/zero", f"of={store}/filler"], capture_output=True, check=False)
        alice.images("remove", "dask", "--store", store)
        alice.images("prune", "--store", store, "--older-than", "0")
        assert not before.exists()
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)


def test_prune_counts_from_the_loss_of_the_name_and_says_what_it_cannot_know(alice, store, publish):
    old = publish()
    age(old, 100)
    new = publish()
    result = alice.images("prune", "--store", store)
    assert "Kept" in result.stdout and "Other users' runs" in result.stderr and "cannot know" in result.stderr
    age(old.with_suffix(".released"), 15)
    assert "Kept" in alice.images("prune", "--store", store, "--older-than", "30d").stdout
    assert "Would remove" in alice.images("prune", "--store", store, "--dry-run").stdout and old.exists()
    alice.images("prune", "--store", store)
    assert list((store / "sha256").iterdir()) == [new]


def test_a_prune_leaves_an_image_that_a_publisher_is_about_to_name(alice, store, publish):
    old = publish()
    publish()
    (store / ".other.sif.0123.part").symlink_to(old.relative_to(store))
    alice.images("prune", "--store", store, "--older-than", "0")
    assert old.exists()


@pytest.mark.parametrize("in_store", [True, False])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: os.truncate(path, 50000), lambda path: os.truncate(path, 0)]
)
def test_damage_is_found_and_is_not_published(alice, store, publish, place, damage, in_store):
    source = small_image(place)
    path = publish(image=source) if in_store else source
    damage(path)
    assert "damaged" in alice.refused("images", "verify", path, status=1)
    assert "damaged" in alice.refused("images", "publish", path, "--name", "copy")
    if in_store:
        assert publish(image=source) == path and file_hash(path) == path.stem


@pytest.mark.parametrize(
    "algorithm",
    [
        "ed25519",
        pytest.param("rsa", marks=pytest.mark.slow),
        pytest.param("ec -pkeyopt ec_paramgen_curve:P-256", marks=pytest.mark.slow),
    ],
)
def test_signatures(alice, carol, store, publish, algorithm):
    (key, public), (other_key, other_public) = make_keys(alice, "site", algorithm), make_keys(alice, "other")
    verify = ["images", "verify", "dask", "--store", store, "--key"]
    unsigned = publish()
    assert "is not signed" in carol.refused(*verify, public, status=1)
    alice.images("sign", "dask", "--store", store, "--key", other_key)
    assert "no valid signature" in carol.refused(*verify, public, status=1)
    signed = alice.path("images", "sign", "dask", "--store", store, "--key", key)
    assert "signed with a trusted key" in carol.ibstack(*verify, other_public, "--key", public).stdout
    assert (file_hash(signed), file_hash(unsigned)) == (signed.stem, unsigned.stem)


def test_a_signed_file_that_is_changed_fails_though_it_has_no_hash(alice, place):
    key, public = make_keys(alice, "site")
    alice.run("cp", small_image(place, sealed=False), "by-hand.sif")
    assert "no hash to check" in alice.refused("images", "verify", "by-hand.sif", status=1)
    alice.images("sign", "by-hand.sif", "--key", key)
    alice.images("verify", "by-hand.sif", "--key", public)
    flip_a_bit(alice.folder / "by-hand.sif", back=20000)
    assert "no valid signature" in alice.refused("images", "verify", "by-hand.sif", "--key", public, status=1)
    assert "not a private key" in alice.refused("images", "sign", "by-hand.sif", "--key", public)


def test_lmod_loads_the_modulefile(alice, carol, store, publish):
    if not os.path.exists(LMOD):
        accounts.unavailable("Lmod is not installed; scripts/test installs it")
    paths = {"default": publish("default"), "default:old": publish("default:old")}
    for name in paths:
        alice.shell(f"umask 077; ibstack images module {name} --store '{store}' --output modules")
    script = f"""
        PATH=/usr/bin:/bin; source {LMOD}; module use {alice.folder}/modules
        module load ibstack-default/latest; ibstack images path; command -v apptainer
        module load ibstack-default/old; ibstack images path
        module whatis ibstack-default/old 2>&1 | grep -o 'Dask 2026.1.0'
        module purge; echo "[$IBSTACK_IMAGE$IBSTACK_IMAGES] $PATH"
    """
    expected = [paths["default"], APPTAINER, paths["default:old"], "Dask 2026.1.0", "[] /usr/bin:/bin"]
    assert carol.shell(script).stdout.splitlines() == list(map(str, expected))


def test_bad_input_gets_one_error_and_changes_nothing(alice, store, publish, place):
    path = publish()
    shutil.copy(small_image(place), store / "loose.sif")
    alice.write("future/store.json", '{"format": 2}')
    before = sorted(store.rglob("*"))
    there = ["--store", store]
    for words, message in [
        (["path", "dsak", *there], "did you mean dask?"),
        (["path", "sha256:12", *there], "not a hash"),
        (["path", "/etc/passwd"], "not an image file"),
        (["path", "absent.sif"], "there is no image"),
        (["path", "future"], "write ./future"),
        (["path", "None"], "write `none`"),
        (["publish", path, "--name", "../up", *there], "cannot name an image"),
        (["publish", path, "--name", "", *there], "cannot name an image"),
        (["publish", path, "--name", "loose", *there], "did not publish"),
        (["publish", path, "--name", "x", "--group", "absent", *there], "there is no group"),
        (["publish", path, "--name", "x", "--key", "absent.pem", *there], "cannot read the key"),
        (["publish", path, "--name", "x", "--store", "/etc/passwd"], "not a folder"),
        (["publish", path, "--name", "x", "--store", "future"], "has format 2"),
        (["remove", "loose", *there], "is a file"),
        (["prune", "--store", "/etc"], "not an image store"),
        (["prune", "--older-than", "never", *there], "not a time"),
    ]:
        assert message in alice.refused("images", *words)
    assert sorted(store.rglob("*")) == before
