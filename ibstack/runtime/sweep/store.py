"""The folder in which a sweep keeps its results. Later releases must read it, so its form is fixed by FORMAT.

    sweep.json                      {"format": 1}
    FUNCTION-TIME-RANDOM.results    records, which one call of `sweep` has appended

FUNCTION is the function's fingerprint. No file has two writers, so none needs a lock. A record is a batch:

    4 bytes         b"IBSW"
    4, 8            the number of results, and the size of their pickle (little-endian, as are the rest)
    4, 4            the CRC-32 of the keys, and of the pickle
    4               the CRC-32 of the 24 bytes above
    16 a result     the inputs' keys; zeros for an input that failed
    the rest        the pickle of a list, with a place for each key

Keys and fingerprints are opaque here. A release that derives them in another way computes anew, and misreads nothing.
"""

import os
import stat
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import refresh_listing
from ibstack.core.ownership import require_own
from ibstack.core.records import read_record, write_record

FORMAT = 1
KEY_BYTES = 16
NO_KEY = bytes(KEY_BYTES)
_MARKER, _SUFFIX, _MAGIC = "sweep.json", ".results", b"IBSW"
_HEADER, _CHECK = struct.Struct("<4sIQII"), struct.Struct("<I")
_SYNC_SECONDS = 10
_PLACE_BITS = 32


@dataclass(frozen=True)
class Marker:
    """sweep.json."""

    format: int


class _Record(NamedTuple):
    file: Path
    offset: int
    """Of its pickle, as are the size and the checksum."""
    size: int
    checksum: int


def open_folder(path: Path) -> None:
    """Makes it, or sees that it is a sweep's and that nobody else can have put a pickle in it."""
    with _explained(path):
        refresh_listing(path.parent)
        if os.path.lexists(path) and not path.is_dir():
            raise InputError(f"keep: {path} is not a folder.", "name a new folder, or one that a sweep has made.")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (owner := path.stat().st_uid) != os.getuid():
            raise InputError(
                f"keep: {path} belongs to another account (uid {owner}), and its results could run code as you.",
                "name a folder of your own.",
            )
        refresh_listing(path)
        if _MARKER not in (names := os.listdir(path)):
            if any(not name.startswith(f".{_MARKER}.") for name in names):
                raise InputError(
                    f"keep: {path} holds files that are not a sweep's.", f"name a new folder, such as {path / 'sweep'}."
                )
            write_record(path / _MARKER, Marker(FORMAT))
        if not (marker := read_record(path / _MARKER, Marker)):
            raise InputError(f"keep: {path / _MARKER} is damaged, or is not ibstack's.", "name a new folder.")
        if marker.format != FORMAT:
            raise InputError(
                f"keep: {path} has format {marker.format}, and this ibstack reads format {FORMAT}.",
                "upgrade ibstack, or name a new folder.",
            )
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IbstackError(
            f"cannot keep results in {folder}: {error.strerror}.",
            "check the path, its permissions and your quota. The same call then goes on from what is kept.",
        ) from error


def _open_own(path: Path) -> BinaryIO:
    file = path.open("rb")
    try:
        require_own(path, os.fstat(file.fileno()))
    except InputError:
        file.close()
        raise
    return file


class Store:
    """The results of one function."""

    def __init__(self, folder: Path, function: str, unpack: Callable[[bytes], list[Any]]):
        self._folder, self._function, self._unpack = folder, function, unpack
        self._records: list[_Record] = []
        self._loaded: dict[int, list[Any] | None] = {}
        self.places: dict[bytes, int] = {}
        """For each key, the number of its latest record and its place there, in one integer to save memory."""
        self._own: BinaryIO | None = None
        self._synced_at = time.monotonic()
        with _explained(folder):
            files = sorted(folder.glob(f"*{_SUFFIX}"))
            self.has_other_functions = any(not file.name.startswith(function) for file in files)
            for file in files:
                if file.name.startswith(function):
                    self._index(file)
        self.places.pop(NO_KEY, None)

    def _index(self, path: Path) -> None:
        """Up to the first record that is not whole: its writer was killed, or is still at work."""
        with _open_own(path) as file:
            length = os.fstat(file.fileno()).st_size
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                magic, count, size, keys_checksum, checksum = _HEADER.unpack(header)
                if magic != _MAGIC or file.read(_CHECK.size) != _CHECK.pack(zlib.crc32(header)):
                    return
                keys = file.read(count * KEY_BYTES)
                if file.tell() + size > length:
                    return
                if zlib.crc32(keys) == keys_checksum:
                    first = len(self._records) << _PLACE_BITS
                    self.places.update(
                        zip(struct.unpack(f"{KEY_BYTES}s" * count, keys), range(first, first + count), strict=True)
                    )
                    self._records.append(_Record(path, file.tell(), size, checksum))
                file.seek(size, os.SEEK_CUR)

    def get(self, key: bytes, missing: object) -> Any:
        if (place := self.places.get(key)) is None:
            return missing
        number = place >> _PLACE_BITS
        if number not in self._loaded:
            self._loaded[number] = self._load(self._records[number])
        results = self._loaded[number]
        return missing if results is None else results[place - (number << _PLACE_BITS)]

    def _load(self, record: _Record) -> list[Any] | None:
        with _explained(self._folder), _open_own(record.file) as file:
            file.seek(record.offset)
            pickled = file.read(record.size)
        if zlib.crc32(pickled) != record.checksum:
            return None
        try:
            return self._unpack(pickled)
        except MemoryError:
            raise
        except Exception:  # as after the upgrade of a library
            return None

    def append(self, keys: Sequence[bytes], pickled: bytes) -> None:
        joined = b"".join(keys)
        header = _HEADER.pack(_MAGIC, len(keys), len(pickled), zlib.crc32(joined), zlib.crc32(pickled))
        with _explained(self._folder):
            if not self._own:
                name = f"{self._function}-{time.time_ns():016x}-{os.urandom(4).hex()}{_SUFFIX}"
                self._own = os.fdopen(os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
            self._own.writelines((header, _CHECK.pack(zlib.crc32(header)), joined, pickled))
            self._own.flush()
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:  # This node may be lost, with its cache.
                os.fsync(self._own.fileno())
                self._synced_at = time.monotonic()

    def close(self) -> None:
        if self._own:
            with _explained(self._folder), self._own:
                os.fsync(self._own.fileno())
