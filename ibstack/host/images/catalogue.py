"""What `images list` and `images inspect` say."""

from __future__ import annotations

import pwd
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ibstack.core.errors import InputError
from ibstack.host.images.integrity import named_hash
from ibstack.host.images.lookup import read_image
from ibstack.host.images.sif import Sif
from ibstack.host.images.store import Store, readers


def describe(path: Path, store: Store | None) -> dict[str, Any]:
    """An image that cannot be read has a `problem` in place of a `manifest`."""
    names = [str(name) for name, target in store.names().items() if target == path] if store else []
    facts: dict[str, Any] = {"names": names, "store": store and str(store.path), "path": str(path)}
    facts |= {"sha256": named_hash(path) or None}
    facts |= dict.fromkeys(("size", "added", "owner", "readers", "signed", "manifest", "problem"))
    try:
        status = path.stat()
        added = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
        facts |= {"size": status.st_size, "added": added, "owner": _user(status.st_uid), "readers": readers(status)}
        facts["manifest"] = asdict(read_image(path).manifest)
        facts["signed"] = path.is_file() and bool(Sif.open(path).signatures)
    except InputError as error:
        facts["problem"] = error.message
    except OSError as error:
        facts["problem"] = f"{path}: {error.strerror}."
    return facts


def contents(store: Store) -> list[dict[str, Any]]:
    """Named images first."""
    return [describe(path, store) for path in dict.fromkeys([*store.names().values(), *store.images()])]


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
