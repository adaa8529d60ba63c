"""A node's store: each worker appends batches to a file of its own, and the node's other workers read them there.

The files have no name, so they end with their worker however it ends, and no other account can open them. A reader
reaches one through /proc. Only the indexes have names, which say where in /proc to look.
"""

from __future__ import annotations

import errno
import mmap
import os
import secrets
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ibstack.runtime.exchange.batches import OFFSET_BYTES, Entry, decode_entries, encode_entries

_TOKEN_BYTES = 16
_SPAN = struct.Struct("=qq")
_MOST_VIEWS = 1024
_LEAST_CLAIMED = 2**20
# Dask lets a worker's own data reach this share of its limit, as the outputs may while the shards are still there.
_WORKERS_SHARE = 0.6
_STORES_SHARE = 0.35


class ShardsLost(Exception):
    """A worker that held some of the node's shards has ended, or has closed the shuffle."""


def nameless_file(folder: Path, prefix: str = "ibstack-shuffle-") -> int:
    """/proc shows the prefix."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=prefix)
    os.unlink(name)
    return descriptor


def can_share_files(folder: Path) -> bool:
    """Some FUSE file systems cannot open a file that has lost its name."""
    try:
        with open(nameless_file(folder), "rb") as file, open(f"/proc/{os.getpid()}/fd/{file.fileno()}", "rb") as again:
            return os.path.sameopenfile(file.fileno(), again.fileno())
    except OSError:
        return False


def write_all(descriptor: int, views: Iterable[memoryview], position: int) -> None:
    remaining = [view for view in views if view]
    while remaining:
        written = os.pwritev(descriptor, remaining[:_MOST_VIEWS], position)
        position += written
        while remaining and written >= len(remaining[0]):
            written -= len(remaining.pop(0))
        if written:
            remaining[0] = remaining[0][written:]


def map_range(descriptor: int, position: int, size: int) -> memoryview:
    """A writable view of part of a file. The space is claimed first, so that a full file system is an error and not a SIGBUS."""
    os.posix_fallocate(descriptor, position, size)
    lead = position % mmap.PAGESIZE
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    return memoryview(mmap.mmap(descriptor, lead + size, flags, offset=position - lead))[lead:]


def remove_indexes(store: Path, pid: int, shuffle: str = "*") -> None:
    for index in store.glob(f"{shuffle}/{pid}-*"):
        with suppress(OSError):
            index.unlink()
            index.parent.rmdir()


@dataclass
class Store:
    """One worker's access to its node's store."""

    node: str
    folder: Path
    overflow: Path | None = None
    """If `folder` is in memory: where shards go that the worker's limit has no room for."""
    memory_limit: int = 0
    memory_in_use: Callable[[], int] = int
    is_on_local_disk: bool = False
    files: weakref.WeakSet[ShardFile] = field(default_factory=weakref.WeakSet)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def folder_for(self, size: int) -> Path:
        """Call with the lock held."""
        if not self.overflow or not self.memory_limit:
            return self.folder
        room = min(_STORES_SHARE * self.memory_limit, _WORKERS_SHARE * self.memory_limit - self.memory_in_use())
        stored = sum(file.size for file in self.files if file.is_in_memory)
        return self.folder if stored + size <= room else self.overflow


class ShardFile:
    """Batches, and their index. It begins with a token, by which a reader knows that /proc has led to the right file."""

    def __init__(self, folder: Path, indexes: Path, *, is_in_memory: bool, is_on_local_disk: bool):
        self.folder, self.is_in_memory, self.size = folder, is_in_memory, _TOKEN_BYTES
        self._is_on_local_disk = is_on_local_disk
        self.descriptor, token = self._own(nameless_file(folder)), secrets.token_bytes(_TOKEN_BYTES)
        write_all(self.descriptor, [memoryview(token)], 0)
        name = indexes / f"{os.getpid()}-{self.descriptor}-{token.hex()}"
        while True:
            indexes.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # Another worker has just removed the empty folder.
                self._index = self._own(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
                return

    def _own(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def finish(self, entries: Iterable[Entry], views: Sequence[memoryview], position: int) -> None:
        """Writes what is not yet in the room at `position`, and then tells the readers of it."""
        data = encode_entries(entries, position)
        try:
            if self._is_on_local_disk and (size := sum(map(len, views))) >= _LEAST_CLAIMED:
                os.posix_fallocate(self.descriptor, position, size)  # Or ext4 claims the space block by block.
            write_all(self.descriptor, views, position)
            if os.write(self._index, data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            error.filename = str(self.folder)
            raise

    def discard(self) -> None:
        """The descriptors stay taken, so that a thread that is still writing cannot hit another file."""
        with open(os.devnull, "r+b") as nothing:
            for descriptor in (self.descriptor, self._index):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        self.size = 0


class _Stored(NamedTuple):
    entry: Entry
    file: str
    """The name of its index."""


class ShuffleFiles:
    """One shuffle in the store. Any thread may use it."""

    def __init__(self, store: Store, name: str):
        self._store, self._indexes = store, store.folder / name
        self._files: dict[Path, ShardFile] = {}
        self._batches: dict[int, list[_Stored]] | None = None
        self._is_closed = False
        self.bytes_written = self.bytes_read = 0

    def reserve(self, size: int) -> tuple[ShardFile, int]:
        """A file, and the position of that much room in it."""
        with self._store.lock:
            if self._is_closed:
                raise ShardsLost("the shuffle is closed")
            folder = self._store.folder_for(size)
            if folder not in self._files:
                is_in_memory = self._store.overflow not in (None, folder)
                self._files[folder] = ShardFile(
                    folder, self._indexes, is_in_memory=is_in_memory, is_on_local_disk=self._store.is_on_local_disk
                )
                self._store.files.add(self._files[folder])
            file = self._files[folder]
            file.size += size
            self.bytes_written += size
            return file, file.size - size

    def append(self, entries: Iterable[Entry], views: Sequence[memoryview]) -> None:
        file, position = self.reserve(sum(map(len, views)))
        file.finish(entries, views, position)

    def batches(self, inputs: int) -> dict[int, list[_Stored]]:
        """The batches of the whole node, by input. Call it only once all have been written."""
        if self._batches is None:
            found: dict[int, list[_Stored]] = {}
            with suppress(FileNotFoundError):
                for name in sorted(os.listdir(self._indexes)):
                    with open(f"{self._indexes}/{name}", "rb", buffering=0) as index:
                        for entry in decode_entries(index.read()):
                            found.setdefault(entry.input, []).append(_Stored(entry, name))
            if len(found) < inputs:
                raise ShardsLost(f"the node has {len(found)} of {inputs} inputs")
            self._batches = found
        return self._batches

    def close(self) -> None:
        with self._store.lock:
            self._is_closed = True
        if self._files:
            remove_indexes(self._store.folder, os.getpid(), self._indexes.name)
        while self._files:
            self._files.popitem()[1].discard()


class Shard(NamedTuple):
    descriptor: int
    position: int
    size: int
    batch: Entry


class OutputReader:
    """Reads the shards of one slot. It maps nothing, so the store never counts as the worker's memory."""

    def __init__(self, files: ShuffleFiles, slot: int, inputs: int):
        """`inputs` is the least number that the node must have."""
        self._files, self._batches, self._slot = files, files.batches(inputs), slot
        self._descriptors: dict[str, int] = {}

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def inputs(self) -> list[int]:
        return sorted(self._batches)

    def find(self, number: int) -> Shard:
        """An input that ran twice has two batches for the slot, of which one counts."""
        slot = self._slot
        for entry, file in self._batches.get(number, ()):
            if entry.start <= slot < entry.stop:
                descriptor = self._descriptors.get(file) or self._open(file)
                row = entry.position + OFFSET_BYTES * (slot - entry.start)
                start, stop = _SPAN.unpack(os.pread(descriptor, _SPAN.size, row))
                return Shard(descriptor, entry.position + start, stop - start, entry)
        raise ShardsLost(f"the node lacks a shard of input {number}")

    def _open(self, file: str) -> int:
        pid, number, token = file.split("-")
        try:
            descriptor = self._descriptors[file] = os.open(f"/proc/{pid}/fd/{number}", os.O_RDONLY | os.O_NONBLOCK)
            if os.pread(descriptor, _TOKEN_BYTES, 0).hex() == token:
                return descriptor
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):
                raise
        raise ShardsLost(f"process {pid} no longer holds its shards")

    def prelude(self, shard: Shard) -> bytes:
        batch = shard.batch
        position = batch.position + OFFSET_BYTES * (batch.stop - batch.start + 1)
        data = bytearray(batch.prelude_size)
        self.read(Shard(shard.descriptor, position, len(data), batch), memoryview(data))
        return bytes(data)

    def read(self, shard: Shard, target: memoryview) -> None:
        """Reads the shard into the start of `target`."""
        descriptor, position, size, _ = shard
        done = 0
        while done < size:
            if not (count := os.preadv(descriptor, [target[done:size]], position + done)):
                raise ShardsLost("a file of the store is too short")
            done += count
        self._files.bytes_read += size
