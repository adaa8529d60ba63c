"""Install the ibstack package that sits in a folder. There is no wheel: the builder may itself be one."""

import runpy
import shutil
import sys
import sysconfig
from pathlib import Path

source = Path(sys.argv[1])
site_packages = Path(sysconfig.get_path("purelib"))
for older in [*site_packages.glob("ibstack"), *site_packages.glob("ibstack-[0-9]*.dist-info")]:
    shutil.rmtree(older)
shutil.copytree(source, site_packages / "ibstack", ignore=shutil.ignore_patterns("__pycache__", "_assets"))

version = runpy.run_path(str(source / "_version.py"))["__version__"]
record = site_packages / f"ibstack-{version}.dist-info"
record.mkdir()
(record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: ibstack\nVersion: {version}\n")
(record / "entry_points.txt").write_text("[distributed.comm.backends]\ntls-ucx = ibstack.comm.backend:TlsUcxBackend\n")

# For a user's own Python, which must get none of the image's other packages.
alone = Path(sys.prefix, "share/runtime")
shutil.rmtree(alone, ignore_errors=True)
alone.mkdir(parents=True)
for folder in (site_packages / "ibstack", record):
    (alone / folder.name).symlink_to(folder)
