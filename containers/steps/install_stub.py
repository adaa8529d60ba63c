"""Installs stub.py as the package ibstack, in place of any other, and keeps the given runtime.zip for it."""

import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

runtime, share = Path(sys.argv[1]), Path(sys.prefix, "share")
site_packages = Path(sysconfig.get_path("purelib"))
for earlier in [
    *site_packages.glob("ibstack"),
    *site_packages.glob("ibstack-[0-9]*.dist-info"),
    *share.glob("runtime"),
]:
    shutil.rmtree(earlier)

(site_packages / "ibstack").mkdir()
shutil.copy(Path(__file__).with_name("stub.py"), site_packages / "ibstack/__init__.py")
shutil.copy(runtime, share / "runtime.zip")
with zipfile.ZipFile(runtime) as archive:  # Dask finds tls-ucx:// by the entry point in these.
    archive.extractall(site_packages, [name for name in archive.namelist() if ".dist-info/" in name])
