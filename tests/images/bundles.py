"""Debian's rdma-core and UCX packages, laid out as the vendor's bundles are. The vendor's own cannot be had here."""

import subprocess
import tarfile
import tempfile
from pathlib import Path

from ibstack.host.images.proxy_and_mirrors import debian_mirror

_PACKAGES = ["libibverbs1", "ibverbs-providers", "ibverbs-utils", "libibumad3", "libibmad5", "libucx0", "ucx-utils"]
# Daemons and kernel settings, which have no place in an image.
HOST_ONLY = ["rdma-core", "opensm"]


def download_packages(release, folder):
    state = Path(tempfile.mkdtemp(dir=folder))
    (state / "lists/partial").mkdir(parents=True)
    (state / "sources.list").write_text(f"deb {debian_mirror()} {release} main\n")
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": "."}
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", *(f"-oDir::{k}={state / v}" for k, v in places.items())]
    subprocess.run([*apt, "update"], check=True)
    rdmacm = "librdmacm1" if release == "bookworm" else "librdmacm1t64"
    subprocess.run([*apt, "download", *_PACKAGES, rdmacm, *HOST_ONLY], cwd=state, check=True)
    return sorted(state.glob("*.deb"))


def mlnx_ofed_tarball(packages, folder):
    name = "MLNX_OFED_LINUX-stand-in-x86_64"
    path = Path(tempfile.mkdtemp(dir=folder), f"{name}.tgz")
    path.parent.chmod(0o755)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for package in packages:
            archive.add(package, f"./{name}/DEBS/{package.name}")
    return path
