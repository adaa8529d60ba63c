"""The host's RDMA driver, and whether an image's verbs stack can work with it."""

import re
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_line
from ibstack.core.manifest import Manifest

_VENDOR_MODULES = ("mlx5_core", "mlx4_core")
# The kernel's own modules have no version, or a short one such as 5.0-0. The vendor's look like 5.8-4.1.5.
_VENDOR_VERSION = re.compile(r"\d+\.\d+-\d+\.\d+.*")
# 24.10 was the last MLNX_OFED. DOCA also ships that and earlier modules, and sysfs cannot tell those apart.
_FIRST_DOCA_ONLY = 25
_FIRST_WITH_RDMA_CORE = 5


@dataclass(frozen=True)
class Driver:
    kind: str
    """MOFED, DOCA, inbox or none."""
    version: str = ""
    """The version of the vendor's kernel module. The kernel's own driver has none."""

    def __str__(self) -> str:
        return f"{self.kind} {self.version}".strip()


def host_driver(sysfs: Path) -> Driver:
    """The driver that is loaded, which after an upgrade is not the one that ofed_info names."""
    for module in _VENDOR_MODULES:
        version = read_line(sysfs / "module" / module / "version")
        if _VENDOR_VERSION.fullmatch(version):
            return Driver("DOCA" if _major(version) >= _FIRST_DOCA_ONLY else "MOFED", version)
    has_devices = any(sysfs.glob("class/infiniband/*"))
    return Driver("inbox" if has_devices or (sysfs / "module/ib_core").exists() else "none")


def check_pair(driver: Driver, manifest: Manifest) -> None:
    """Raises for a pair that is known not to work. Passing is no proof: only a transfer is."""
    if driver.kind == "MOFED" and _major(driver.version) < _FIRST_WITH_RDMA_CORE:
        raise IbstackError(
            f"this host runs {driver}, whose verbs are not rdma-core's, and the image has {manifest.verbs_stack}.",
            "ask your administrator for MOFED 5 or later, DOCA or the kernel's own driver; or run with --rdma off.",
        )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
