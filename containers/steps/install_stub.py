"""Installs stub.py as the package ibstack, in place of any other, with a runtime.zip of the ibstack that builds the image."""

import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

from ibstack.host.runtime_archive import make_archive

share = Path(sys.prefix, "share")
site_packages = Path(sysconfig.get_path("purelib"))
for earlier in [
    *site_packages.glob("ibstack"),
    *site_packages.glob("ibstack-[0-9]*.dist-info"),
    *share.glob("runtime"),
]:
    shutil.rmtree(earlier)

(site_packages / "ibstack").mkdir()
shutil.copy(Path(__file__).with_name("stub.py"), site_packages / "ibstack/__init__.py")
(share / "runtime.zip").write_bytes(make_archive())
with zipfile.ZipFile(share / "runtime.zip") as archive:  # Dask finds tls-ucx:// by the entry point in these.
    archive.extractall(site_packages, [name for name in archive.namelist() if ".dist-info/" in name])
