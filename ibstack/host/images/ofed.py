"""Picks the user-space verbs and UCX packages out of an MLNX_OFED or DOCA bundle."""

import lzma
import platform
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ibstack.core.errors import InputError

# Each is needed under one of its names.
_NEEDED = (("libibverbs1",), ("ibverbs-providers",), ("librdmacm1", "librdmacm1t64"), ("ucx", "libucx0"))
_OPTIONAL = ("ibverbs-utils", "libibmad5", "libibumad3", "ucx-cuda", "ucx-utils")
_WANTED = {*_OPTIONAL, *(name for names in _NEEDED for name in names)}
# DOCA comes as one package that holds a repository.
_REPOSITORY = re.compile(r"doca-host.*\.deb")
_HINT = "take the Debian or Ubuntu bundle of your release, whatever system the hosts run."


def stage_bundle(bundle: Path, folder: Path) -> None:
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    folder.mkdir()
    seen = []
    try:
        for name, stream in _files(bundle):
            seen.append(name)
            if name.partition("_")[0] in _WANTED and name.endswith((f"_{architecture}.deb", f".{architecture}.deb")):
                with (folder / name).open("wb") as copy:
                    shutil.copyfileobj(stream, copy)
    except (tarfile.TarError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"cannot unpack the bundle {bundle}: {error}.", "download it again, or unpack it and give the folder."
        ) from error

    found = sorted(path.name.partition("_")[0] for path in folder.iterdir())
    if not found and any(name.endswith(".rpm") for name in seen):
        raise InputError(f"the bundle {bundle} holds RPMs, and the image is Debian.", _HINT)
    if missing := [names[0] for names in _NEEDED if not set(names) & set(found)]:
        raise InputError(
            f"the bundle {bundle} has no {', '.join(missing)} for {architecture}.", f"{_HINT} MOFED 4 is too old."
        )
    if twice := sorted({name for name in found if found.count(name) > 1}):
        raise InputError(
            f"the bundle {bundle} has several versions of {', '.join(twice)}.", "give one release's folder."
        )


def _files(bundle: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """By base name: no path in an archive is ever used."""
    for path in sorted(bundle.rglob("*")) if bundle.is_dir() else [bundle]:
        if path.is_file():
            with path.open("rb") as stream:
                if _REPOSITORY.fullmatch(path.name) or (path == bundle and path.suffix == ".deb"):
                    yield from _members(_payload(stream))
                elif path == bundle and path.suffix != ".rpm":
                    yield from _members(stream)
                else:
                    yield path.name, stream


def _members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield Path(member.name).name, content


def _payload(package: IO[bytes]) -> IO[bytes]:
    """Moves to the data of a .deb, which is an ar archive. A login node may have no dpkg."""
    package.seek(8)
    while not (header := package.read(60)).startswith(b"data.tar"):
        size = int(header[48:58])
        package.seek(size + size % 2, 1)
    return package
