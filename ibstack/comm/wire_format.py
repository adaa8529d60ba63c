"""What tls-ucx writes to its sockets. Pure.

A record is a prefix (kind, frame count, body size) and a body. A message's body is a table with the place and size of
each frame, and then its packed frames. Frames with a buffer of their own follow on the socket. If any go over UCX, the
sender writes nothing more until the receiver has them. So the next record, if only a farewell, vouches for them.

On a local socket the addresses of such frames follow the body, and the receiver answers with FETCHED once it has them.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

FORMAT = 1
PREFIX = struct.Struct("<4sIQ")
MESSAGE, HELLO, REFUSAL, FAREWELL = b"ibsM", b"ibsH", b"ibsR", b"ibsF"
FETCHED = b"ibsT"
DEFAULT_THRESHOLD = 256 * 1024
PACKED, APART, BY_UCX, ON_GPU = range(4)

_PLACE_SHIFT = 62
_SIZE_MASK = (1 << _PLACE_SHIFT) - 1
_LARGEST_FRAME = 1 << 46
_LARGEST_PACKED = 2**16
_LARGEST_GREETING = 2**20
# What is packed lives as long as an array that is packed with it.
_PACKED_BEFORE_AN_ARRAY = 2048
_LEAST_SHARD, _LEAST_OF_SHARDS = 2**14, 2**16
_HELLO = struct.Struct("<QQQ")


class BadRecord(ValueError):
    pass


class Hello(NamedTuple):
    token: int
    tag: int
    """What frames for the greeting end must bear."""
    ordinal: int
    address: bytes

    def encode(self) -> bytes:
        return control_record(HELLO, _HELLO.pack(self.token, self.tag, self.ordinal) + self.address)

    @classmethod
    def decode(cls, body: memoryview) -> Hello:
        if len(body) <= _HELLO.size:
            raise BadRecord("a greeting without an address")
        token, tag, ordinal = _HELLO.unpack_from(body)
        return cls(token, tag, ordinal, bytes(body[_HELLO.size :]))


def control_record(kind: bytes, body: bytes) -> bytes:
    return PREFIX.pack(kind, 0, len(body)) + body


def bulk_of(frames: Sequence[Any], sizes: Sequence[int], threshold: int | None) -> Collection[int]:
    """The indexes of the frames that the receiver should fetch.

    With no threshold the message decides: arrays count together, since a shuffle's shards are each small. Pickles and
    headers are bytes, and stay on the socket unless they are large.
    """
    if threshold:
        return {index for index, size in enumerate(sizes) if size >= threshold}
    if sum(sizes) < _LEAST_OF_SHARDS:
        return ()
    bulk = {
        index
        for index, size in enumerate(sizes)
        if size >= (DEFAULT_THRESHOLD if type(frames[index]) is bytes else _LEAST_SHARD)
    }
    return bulk if sum(sizes[index] for index in bulk) >= _LEAST_OF_SHARDS else ()


def encode(
    frames: Sequence[Any], sizes: Sequence[int], bulk: Collection[int], on_gpu: Collection[int] = ()
) -> tuple[bytes, list[Any], list[Any]]:
    """The record, the frames that follow it on the socket, and those to be fetched."""
    table, packed, apart, by_ucx = [], [], [], []
    packed_size, has_array = 0, False
    for index, (frame, size) in enumerate(zip(frames, sizes, strict=True)):
        is_array = size and type(frame) is not bytes
        if index in on_gpu:
            table.append(ON_GPU << _PLACE_SHIFT | size)
            by_ucx += [frame] if size else []
        elif index in bulk:
            table.append(BY_UCX << _PLACE_SHIFT | size)
            by_ucx.append(frame)
        elif size > _LARGEST_PACKED or (is_array and (has_array or packed_size > _PACKED_BEFORE_AN_ARRAY)):
            table.append(APART << _PLACE_SHIFT | size)
            apart.append(frame)
        else:
            table.append(size)
            packed.append(frame)
            packed_size += size
            has_array = has_array or bool(is_array)
    count = len(table)
    head = struct.pack(f"<4sIQ{count}Q", MESSAGE, count, 8 * count + packed_size, *table)
    return b"".join([head, *packed]), apart, by_ucx


def parse_prefix(data: bytes) -> tuple[bytes, int, int]:
    """The kind, the frame count and the size of the body."""
    kind, count, size = PREFIX.unpack(data)
    if kind == MESSAGE:
        fits = count and 8 * count <= size <= (8 + _LARGEST_PACKED) * count
    elif kind in (FAREWELL, FETCHED):
        fits = not count and not size
    else:
        fits = kind in (HELLO, REFUSAL) and not count and 0 < size <= _LARGEST_GREETING
    if not fits:
        raise BadRecord(f"a record that begins {data.hex()}")
    return kind, count, size


def parse_body(count: int, body: memoryview) -> tuple[list[memoryview], list[tuple[int, int, int]]]:
    """The frames, empty where they are yet to come; and the index, place and size of those."""
    frames, awaited = [], []
    offset = 8 * count
    for entry in struct.unpack_from(f"<{count}Q", body):
        if entry <= _LARGEST_PACKED:
            frames.append(body[offset : offset + entry])
            offset += entry
            continue
        place, size = entry >> _PLACE_SHIFT, entry & _SIZE_MASK
        if place == PACKED or size > _LARGEST_FRAME or not (size or place == ON_GPU):
            raise BadRecord(f"a frame of {size} bytes in place {place}")
        awaited.append((len(frames), place, size))
        frames.append(body[:0])
    if offset != len(body):
        raise BadRecord("packed frames that do not fill their record")
    return frames, awaited
