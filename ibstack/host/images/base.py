"""Chooses the base system that this account can build on."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.files import read_line
from ibstack.core.settings.sections import BuildSettings
from ibstack.core.slurm.commands import user_name
from ibstack.host.images.proxy_and_mirrors import debian_mirror

_CODE_NAMES = {12: "bookworm", 13: "trixie"}
_ARCHIVES = ("docker-archive", "oci-archive")


@dataclass(frozen=True)
class Base:
    bootstrap: str
    source: str
    release: int = 12
    """The Debian release that debootstrap installs."""

    def header(self) -> str:
        if self.bootstrap == "debootstrap":
            return f"Bootstrap: debootstrap\nOSVersion: {_CODE_NAMES[self.release]}\nMirrorURL: {self.source}\n"
        return f"Bootstrap: {self.bootstrap}\nFrom: {self.source}\n"

    def __str__(self) -> str:
        return f"Debian {self.release} by debootstrap" if self.bootstrap == "debootstrap" else self.source


def has_subordinate_ids() -> bool:
    owners = {line.partition(":")[0] for line in read_line(Path("/etc/subuid")).splitlines()}
    return bool(owners & {user_name(), str(os.getuid())}) and shutil.which("newuidmap") is not None


def has_user_namespaces() -> bool:
    """Without them, an Apptainer that is setuid can build only under the host's fakeroot command."""
    switches = ("user/max_user_namespaces", "kernel/unprivileged_userns_clone")
    return all(read_line(Path("/proc/sys", switch)) != "0" for switch in switches)


def _debootstrap_obstacle(mirror: str | None) -> str:
    if not shutil.which("debootstrap", path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin"):
        return "debootstrap is not installed"
    if os.geteuid() != 0 and not has_subordinate_ids():
        return "your account has no entry in /etc/subuid"
    return "" if mirror else "no Debian mirror is known (set build.debian_mirror)"


def choose_bases(settings: BuildSettings, local_image: Path | None, release: int) -> list[Base]:
    """The bases to try, in order."""
    wanted, registry = settings.base, f"docker://debian:{release}-slim"
    if wanted and wanted != "debootstrap":
        return [_named(wanted)]
    mirror = settings.debian_mirror or debian_mirror()
    obstacle = _debootstrap_obstacle(mirror)
    if mirror and not obstacle:
        return [Base("debootstrap", mirror, release)]
    if wanted:
        raise InputError(f"cannot use debootstrap: {obstacle}.", f"use --base {registry}, or --base IMAGE.sif.")
    return [*([Base("localimage", str(local_image))] if local_image else []), _named(registry)]


def _named(name: str) -> Base:
    scheme, _, rest = name.partition(":")
    if scheme in ("docker", "oras", "library"):
        return Base(scheme, rest.removeprefix("//"))
    path = os.path.abspath(os.path.expanduser(rest.removeprefix("//") if scheme in _ARCHIVES else name))
    if not os.path.exists(path):
        raise InputError(f"the base {name} does not exist.", "give debootstrap, a docker:// address or an image file.")
    return Base(scheme if scheme in _ARCHIVES else "localimage", path)
