"""Whole builds on other bases, with other versions, by hand, as root and with a vendor's stack."""

import hashlib
import json
import shutil
import socket
import subprocess
import tarfile

import pytest

from ibstack.host.images.micromamba import find_micromamba
from ibstack.host.images.proxy_and_mirrors import write_site_folder
from tests.images.bundles import HOST_ONLY, download_packages, mlnx_ofed_tarball
from tests.images.people import Person, alice, carol, interrupt, place, unpack  # noqa: F401
from tests.lab import accounts
from tests.lab.cluster import eventually, running_cluster
from tests.lab.guest import running_guest

# ruff: noqa: F811  (fixtures are imported)
pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("other images")]
SCATTER = """
import ibstack, numpy
with ibstack.connect() as client:
    block = numpy.arange(2**20, dtype="f8")
    copy = client.scatter(block, direct=True)
    routes = [comm.route() for comms in client.rpc.available.values() for comm in comms]
    print(client.submit(numpy.array_equal, copy, copy).result(), (client.gather(copy, direct=True) == block).all())
    print(sorted({lane[0] for route in routes for lane in route.lanes}))
"""
BETWEEN_WORKERS = """
import numpy
from ibstack.runtime.startup.ucx_library import version
first, second = client.nthreads()
block = client.submit(numpy.arange, 2**23, workers=[first])
intact = client.submit(lambda copy: bool((copy == numpy.arange(2**23)).all()), block, workers=[second]).result()
def lanes(dask_worker):
    comms = [comm for comms in dask_worker.rpc.available.values() for comm in comms]
    return sorted({lane[0] for comm in comms for lane in comm.route().lanes} & {"cma", "tcp"})
answer([intact, client.run(lanes)[second], client.run(version)[second]])
"""


def run_the_main_job(image, *protocols):
    with running_cluster(image) as lab:
        bob = lab.session(accounts.BOB)
        shutil.copytree(accounts.REPOSITORY / "examples", bob.folder / "examples")
        for protocol in protocols:
            assert bob.submit("--workers", "2", "--protocol", protocol)["workers"] == 2
            assert bob.run("apptainer", "exec", image, "python", "examples/scatter.py").stdout.endswith("28000000\n")
            bob.ibstack("stop")
            assert bob.ibstack("logs", "--errors").stdout == ""


def locked_lists(manifest):
    return {source: manifest["packages"][source] for source in ("conda", "pip")}


def test_root_builds_the_oldest_python_and_dask(image, place):
    root = Person("root", place).reuse_debian()
    result = root.ibstack("build", "--python", "3.11", "--dask", "2025.5.1")
    print(result.stderr)
    manifest = root.manifest("default")
    assert manifest["versions"]["python"].startswith("3.11.") and manifest["versions"]["distributed"] == "2025.5.1"
    assert "It cannot run protocol ucx" in result.stderr
    run_the_main_job(result.stdout.strip(), "tls-ucx")


def test_debootstrap_as_root_leaves_the_hosts_temporary_files_alone(place):
    root = Person("root", place)
    bystander = root.write("bystander", "This is under /var/tmp, which is mounted during %post.")
    shutil.chown(bystander, accounts.BOB, accounts.BOB)
    assert interrupt(root, "build", "Unpacking the base") == 130
    assert len(list(root.home.glob("cache/debian-12-*.sif"))) == 1
    assert bystander.group() == accounts.BOB
    assert "chgrp: " not in next(root.home.glob("logs/*")).read_text()


def test_an_older_dask_on_the_same_base(carol, image):
    older = carol.path("build", "--from", image, "--dask", "2025.10")
    assert carol.manifest(older)["versions"]["distributed"] == "2025.10.0"
    run_the_main_job(older, "tls-ucx", "ucx")


@pytest.fixture(scope="module")
def archive(image, place):
    """Debian 12 as `docker save` would write it."""
    folder = Person(accounts.ALICE, place).reuse_debian().folder
    root = unpack(next(folder.glob("home/cache/debian-12-*.sif")), folder)
    layer = folder / "layer.tar"
    apptainers_own = [f"--exclude=./{name}" for name in (".*", "singularity", "environment", "dev/*")]
    subprocess.run(["tar", "-C", root, *apptainers_own, "-cf", layer, "."], check=True)
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.read_bytes()).hexdigest()}"]}
    (folder / "config.json").write_text(json.dumps({"architecture": "amd64", "os": "linux", "rootfs": layers}))
    (folder / "manifest.json").write_text('[{"Config": "config.json", "Layers": ["layer.tar"]}]')
    with tarfile.open(folder / "debian.tar", "w") as saved:
        for name in ("manifest.json", "config.json", "layer.tar"):
            saved.add(folder / name, name)
    return folder / "debian.tar"


@pytest.fixture
def registry(archive, tmp_path):
    accounts.require("docker-registry", "skopeo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"version": 0.1, "http": {"addr": f"127.0.0.1:{port}"}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(tmp_path)}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"]) as server:
        try:
            address = f"docker://127.0.0.1:{port}/debian:12"
            push = ["skopeo", "copy", "--quiet", "--dest-tls-verify=false", f"docker-archive:{archive}", address]
            eventually(lambda: subprocess.run(push, check=False).returncode == 0)
            yield address
        finally:
            server.terminate()


def test_an_account_with_no_subuid_entry_builds_a_newer_python_on_a_registry_base(carol, registry):
    variables = {"APPTAINER_NOHTTPS": "1", "APPTAINER_CACHEDIR": str(carol.folder / "cache")}
    result = carol.ibstack("build", "--base", registry, "--python", "3.13", "--output", "newer.sif", env=variables)
    print(result.stderr)
    assert carol.manifest("newer.sif")["versions"]["python"].startswith("3.13.")
    assert not carol.store.exists()
    run_the_main_job(carol.folder / "newer.sif", "tls-ucx", "ucx")


def test_the_definition_files_build_by_hand_and_the_locks_give_the_same_list(alice, archive, image):
    """The steps of docs/how-to/images.md, with the first two lines of cpu.def changed to an archive."""
    for name in ("containers", "ibstack", "slurm"):
        shutil.copytree(accounts.REPOSITORY / name, alice.folder / name)
    shutil.copy(find_micromamba(accounts.TOOLS), alice.folder / "containers")
    write_site_folder(alice.folder / "site", None)
    definition = alice.folder / "containers/cpu.def"
    header = f"Bootstrap: docker-archive\nFrom: {archive}"
    definition.write_text(definition.read_text().replace("Bootstrap: docker\nFrom: debian:12-slim", header))
    assert header in definition.read_text()
    build = [
        "apptainer",
        "build",
        "--fakeroot",
        "--bind",
        f"{alice.folder}/site:/mnt",
        "--mksquashfs-args",
        "-comp gzip -Xcompression-level 1",
    ]
    alice.variables["APPTAINER_CACHEDIR"] = str(alice.folder / "cache")
    alice.run(*build, "ibstack.sif", "containers/cpu.def")
    assert locked_lists(alice.manifest("ibstack.sif")) == locked_lists(alice.manifest(image))

    alice.write("additions/pip.txt", "tabulate\n")
    alice.run(*build, "more.sif", "containers/extend.def")
    assert alice.python("more.sif", "import ibstack, tabulate; print(tabulate.__name__)") == "tabulate\n"


@pytest.fixture(scope="module")
def bundle(place):
    return mlnx_ofed_tarball(download_packages("trixie", place), place)


@pytest.fixture(scope="module")
def vendor_image(image, place, bundle):
    # Debian's perftest depends on libibverbs1, and must not bring a second one.
    result = Person(accounts.ALICE, place).ibstack("build", "--ofed", bundle, "--apt", "perftest")
    print(result.stderr)
    return result.stdout.strip()


def test_a_bundle_becomes_the_only_stack(alice, vendor_image, place):
    manifest = alice.manifest(vendor_image)
    packages = manifest["packages"]
    assert manifest["verbs_stack"] == "vendor" and {"ib", "ib_mlx5", "rdmacm"} <= set(manifest["transports"])
    assert packages["ofed"]["libucx0"].startswith(manifest["versions"]["ucx"])
    assert not {"ucx", "rdma-core"} & packages["conda"].keys()
    assert not {*HOST_ONLY, "libibverbs1"} & packages["apt"].keys() and not set(HOST_ONLY) & packages["ofed"].keys()
    search = "find /opt /usr -type f ( -name libucp.so.* -o -name libibverbs.so.* ) -printf %h\\n"
    found = alice.run("apptainer", "-q", "exec", vendor_image, *search.split()).stdout.split()
    assert found == ["/usr/lib/x86_64-linux-gnu"] * 2


def test_tls_ucx_runs_on_the_bundles_ucx_and_ucx_is_refused_with_the_reason(vendor_image):
    with running_cluster(vendor_image) as lab:
        bob = lab.session(accounts.BOB)
        refused = bob.ibstack("submit", "--protocol", "ucx", check=False)
        assert refused.returncode == 2 and "its UCX is 1.18.1, and ucxx needs 1.19" in refused.stderr
        bob.submit("--workers", "2")
        assert bob.client(BETWEEN_WORKERS) == [True, ["cma"], "1.18.1"]


@pytest.mark.timeout(3600)
def test_the_bundles_provider_opens_a_verbs_device_and_tls_ucx_uses_it(vendor_image):
    accounts.require("qemu-system-x86_64")
    with running_guest(vendor_image, through_fuse=True) as guest:
        guest.run("ibstack", "submit", "--wait", "--rdma", "require", "--exclusive", "--dashboard", "off")
        before = guest.packets()
        output = guest.run("apptainer", "exec", vendor_image, "python", "-c", SCATTER).stdout
        assert output == "True True\n['rc_verbs']\n"
        assert guest.packets() - before > 2 * 8 * 2**20 // 4096


def test_a_bundle_that_cannot_work_is_refused(carol, image, place, bundle):
    assert "needs glibc 2.38" in carol.refused("build", "--from", image, "--ofed", bundle, status=1)
    old = mlnx_ofed_tarball(download_packages("bookworm", place), place)
    assert "UCX 1.13.1 is too old" in carol.refused("build", "--from", image, "--ofed", old, status=1)
