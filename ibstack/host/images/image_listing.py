"""What `images list` and `images inspect` say."""

import pwd
import time
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.manifest import Manifest
from ibstack.host.images.integrity import named_hash
from ibstack.host.images.lookup import read_image
from ibstack.host.images.sif import Sif
from ibstack.host.images.store import Store, readers


@dataclass
class Entry:
    """An image that cannot be read has a `problem` in place of a `manifest`."""

    names: list[str]
    store: str | None
    path: str
    sha256: str | None
    size: int | None = None
    added: str | None = None
    owner: str | None = None
    readers: str | None = None
    signed: bool | None = None
    manifest: Manifest | None = None
    problem: str | None = None


def describe(path: Path, store: Store | None) -> Entry:
    names = [str(name) for name, target in store.names().items() if target == path] if store else []
    entry = Entry(names, str(store.path) if store else None, str(path), named_hash(path) or None)
    try:
        status = path.stat()
        entry.size, entry.owner, entry.readers = status.st_size, _user(status.st_uid), readers(status)
        entry.added = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
        entry.manifest = read_image(path, may_be_foreign=True).manifest
        entry.signed = path.is_file() and bool(Sif.open(path).signatures)
    except InputError as error:
        entry.problem = error.message
    except OSError as error:
        entry.problem = f"{path}: {error.strerror}."
    return entry


def contents(store: Store) -> list[Entry]:
    """Named images first."""
    return [describe(path, store) for path in dict.fromkeys([*store.names().values(), *store.images()])]


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
