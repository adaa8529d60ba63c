"""The state of the files that inputs name. Most texts name none, and are told apart without asking the file server."""

import os
import stat
from collections.abc import Callable, Iterator
from functools import lru_cache

from ibstack.runtime.sweep.fingerprints import digest

_LONGEST_PATH, _FOLDERS_REMEMBERED = 4096, 1024


class NamedFiles:
    def __init__(self, keep: str):
        self._keep = os.path.realpath(keep)
        self._names_in = lru_cache(_FOLDERS_REMEMBERED)(_names_in)
        # Every input may name the same large folder.
        self._walk_before, self._walk_afterwards = (lru_cache(_FOLDERS_REMEMBERED)(self._walk) for _ in range(2))

    def stamp(self, text: str, *, is_whole_input: bool) -> bytes:
        """Empty if the text names no file."""
        if len(text) > _LONGEST_PATH:
            return b""
        folder, slash, name = _as_path(text).rpartition("/")
        names = self._names_in(folder + slash)
        if name in ("", ".", "..") or (names is not None and name not in names):
            return b""
        return self._stamp(text, is_whole_input, self._walk_before)

    def stamp_afterwards(self, text: str, *, is_whole_input: bool) -> bytes:
        """Once the function has run, and may have written it."""
        return self._stamp(text, is_whole_input, self._walk_afterwards)

    def _stamp(self, text: str, is_whole_input: bool, walk: Callable[[str], bytes]) -> bytes:
        try:
            status = os.stat(path := _as_path(text))
        except (OSError, ValueError):
            return b""
        if stat.S_ISREG(status.st_mode):
            return _stamp(status)
        # Any other folder in an input is likely to be where the function writes.
        is_data_set = is_whole_input or bool(os.path.splitext(path)[1])
        if stat.S_ISDIR(status.st_mode) and is_data_set and os.path.basename(path) not in ("", ".", ".."):
            return walk(path)
        return b""

    def _walk(self, folder: str) -> bytes:
        return digest(b"\0".join(self._stamps_under(folder)))

    def _stamps_under(self, top: str) -> Iterator[bytes]:
        for folder, folders, files in os.walk(top):
            folders[:] = sorted(name for name in folders if os.path.realpath(f"{folder}/{name}") != self._keep)
            for path in (f"{folder}/{name}" for name in sorted(files)):
                try:
                    yield os.fsencode(path) + _stamp(os.stat(path))
                except OSError:
                    continue


def looks_like_a_path(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and ("/" in text or "." in text)


def _as_path(text: str) -> str:
    path = text.removeprefix("file://").rstrip("/")
    return os.path.expanduser(path) if path.startswith("~/") else path


def _stamp(status: os.stat_result) -> bytes:
    return b"%d,%d" % (status.st_size, status.st_mtime_ns)


def _names_in(folder: str) -> frozenset[str] | None:
    """None if its files may be there, but cannot be listed."""
    try:
        return frozenset(os.listdir(folder or "."))
    except PermissionError:
        return None
    except (OSError, ValueError):
        return frozenset()
