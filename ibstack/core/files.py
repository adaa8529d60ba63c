"""Files on a shared file system, where a reader must never see half of a write."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

NETWORK_FILE_SYSTEMS = (
    "nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|dvs|afs|pvfs2|glusterfs"
    "|fuse\\.(glusterfs|ceph-fuse|daos|juicefs|quobyte|moosefs)"
)
"""Types in /proc/mounts, as a pattern for Python and bash."""
UNDECODABLE = "\ufdd0"
"""Stands for bytes that are no text. Unicode keeps this code point for a program's own use."""
codecs.register_error("ibstack", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


def as_text(data: bytes) -> str:
    """A user's file: UTF-8, or what its byte-order mark says."""
    return data.decode(json.detect_encoding(data), errors="ibstack")


def ibstack_home() -> Path:
    return Path(os.environ.get("IBSTACK_HOME") or Path.home() / ".ibstack").absolute()


@contextmanager
def temporary_sibling(path: Path) -> Iterator[Path]:
    """An unused name beside `path`, gone afterwards."""
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str, mode: int = 0o600) -> None:
    with temporary_sibling(path) as temporary:
        _create(temporary, text, mode)
        temporary.replace(path)


def write_json(path: Path, value: object, mode: int = 0o600) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n", mode)


def write_json_once(path: Path, value: object, mode: int = 0o600) -> None:
    """Write unless the file exists: of several writers, the first wins."""
    with temporary_sibling(path) as temporary:
        _create(temporary, json.dumps(value, indent=1) + "\n", mode)
        try:
            os.link(temporary, path)
        except OSError:  # Some BeeGFS and FUSE mounts have no hard links.
            if not os.path.lexists(path):
                temporary.rename(path)


def _create(path: Path, text: str, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
        os.fchmod(descriptor, mode)
        file.write(text)


def refresh_listing(folder: Path) -> None:
    """NFS remembers for up to a minute which names a folder has. Opening the folder makes it ask the server."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if the file is missing, empty or damaged."""
    refresh_listing(path.parent)
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_line(path: Path) -> str:
    """A one-line file such as sysfs has, or nothing."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def tail(path: Path, lines: int = 8) -> str:
    refresh_listing(path.parent)
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
