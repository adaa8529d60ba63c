"""Batches: the shards of one input for one node, in the form in which they are sent and stored. Pure.

A node numbers its outputs from 0, and calls them slots. A batch covers a range of slots. Its bytes are a table of
offsets, a prelude that says how to decode the shards, and then the shards in the order of their slots.
"""

import hashlib
import struct
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

BATCH_BYTES = 4 * 2**20
OFFSET_BYTES = 8
ENTRY = struct.Struct("=qqqq16sq")
# Below this a copy costs less than one more piece in a write or a message.
_LEAST_UNCOPIED = 2**18

Piece = Any
"""A flat memoryview of bytes, or a NumPy array with gaps."""


class Entry(NamedTuple):
    """What an index says of a batch."""

    input: int
    start: int
    stop: int
    """Of its range of slots."""
    prelude_size: int
    prelude_digest: bytes
    position: int
    """In a file, or in the parcel that carries it."""


class Batch(NamedTuple):
    entry: Entry
    pieces: list[Piece]
    size: int


class Layout:
    """The node and the slot of each output."""

    def __init__(self, worker_for: Mapping[Any, str], node_of: Mapping[str, str]):
        self.places: dict[Hashable, tuple[str, int]] = {}
        self.outputs: dict[str, list[Any]] = {}
        """By node, in the order of their slots."""
        for output in sorted(worker_for):
            outputs = self.outputs.setdefault(node := node_of[worker_for[output]], [])
            self.places[output] = node, len(outputs)
            outputs.append(output)


def batches_of(number: int, prelude: bytes, slots: range, shards: Iterable[tuple[int, Piece]]) -> Iterator[Batch]:
    """Together they cover `slots`. `shards` has each shard's slot, in rising order, and is read as it is needed."""
    digest = hashlib.sha256(prelude).digest()[:16]

    def batch(start: int, stop: int, group: list[tuple[int, Piece]]) -> Batch:
        sizes = [0] * (stop - start)
        for slot, piece in group:
            sizes[slot - start] = piece.nbytes
        offsets = array("q", accumulate(sizes, initial=OFFSET_BYTES * (len(sizes) + 1) + len(prelude)))
        pieces = [memoryview(offsets.tobytes() + prelude), *(piece for _, piece in group)]
        return Batch(Entry(number, start, stop, len(prelude), digest, 0), pieces, offsets[-1])

    start, size, group = slots.start, 0, list[tuple[int, Piece]]()
    for slot, piece in shards:
        if group and size + piece.nbytes > BATCH_BYTES:
            yield batch(start, slot, group)
            start, size, group = slot, 0, []
        group.append((slot, piece))
        size += piece.nbytes
    yield batch(start, slots.stop, group)


def copy_piece(piece: Piece, target: memoryview, position: int) -> int:
    """Returns where it ends."""
    end: int = position + piece.nbytes
    if type(piece) is memoryview:
        target[position:end] = piece
    else:
        type(piece)(piece.shape, piece.dtype, target, position)[...] = piece
    return end


def pack(pieces: Iterable[Piece], spare: memoryview) -> list[memoryview]:
    """The same bytes as few views. Small pieces and those with gaps are copied to `spare`, which has room for all."""
    views, start, end = [], 0, 0
    for piece in pieces:
        if piece.nbytes < _LEAST_UNCOPIED or type(piece) is not memoryview:
            end = copy_piece(piece, spare, end)
        else:
            views += [spare[start:end], piece]
            start = end
    return [view for view in (*views, spare[start:end]) if view]


def encode_entries(entries: Iterable[Entry], shift: int = 0) -> bytes:
    return b"".join(ENTRY.pack(*entry[:-1], entry.position + shift) for entry in entries)


def decode_entries(data: bytes) -> Iterator[Entry]:
    """An entry that is still being written is left out."""
    return map(Entry._make, ENTRY.iter_unpack(data[: len(data) - len(data) % ENTRY.size]))
