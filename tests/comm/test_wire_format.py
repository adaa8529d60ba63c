import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.comm import wire_format

FRAMES = st.lists(st.tuples(st.integers(0, 2**17), st.sampled_from([bytes, bytearray])), min_size=1, max_size=12)


def parse(data):
    kind, count, size = wire_format.parse_prefix(data[: wire_format.PREFIX.size].ljust(wire_format.PREFIX.size))
    body = memoryview(data[wire_format.PREFIX.size :][:size])
    if len(body) < size:
        return None  # the reader would wait for more
    return wire_format.parse_body(count, body) if kind == wire_format.MESSAGE else wire_format.Hello.decode(body)


@given(FRAMES, st.sampled_from([1, 1024, 2**16, math.inf]))
def test_a_record_gives_back_its_frames(shapes, threshold):
    sent = [kind([index]) * size for index, (size, kind) in enumerate(shapes)]
    sizes = [len(frame) for frame in sent]
    record, apart, large = wire_format.encode(sent, sizes, wire_format.bulk_of(sent, sizes, threshold))
    assert large == [frame for frame in sent if len(frame) >= threshold]
    frames, awaited = parse(record)
    for index, place, size in awaited:
        frames[index] = (large if place == wire_format.BY_UCX else apart).pop(0)
        assert len(frames[index]) == size
    assert (frames, apart, large) == (sent, [], [])


@pytest.mark.parametrize(
    ("frames", "threshold", "bulk"),
    [
        ([bytes(200), *[bytearray(2**16)] * 3], None, {1, 2, 3}),
        ([bytes(200), *[bytearray(2**16)] * 3], 2**18, set()),
        ([bytes(200), *[bytearray(2**14)] * 4, bytearray(100)], None, {1, 2, 3, 4}),
        ([bytes(2**17), bytearray(2**15)], None, set()),
        ([bytes(200), bytes(2**18)], None, {1}),
        ([bytes(200), *[bytearray(1000)] * 500], None, set()),
    ],
)
def test_the_message_decides_what_is_bulk_unless_a_threshold_is_set(frames, threshold, bulk):
    assert set(wire_format.bulk_of(frames, list(map(len, frames)), threshold)) == bulk


@given(FRAMES, st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_record_is_refused_or_is_consistent(shapes, damage):
    sent = [kind(size % 300) for size, kind in shapes]
    sizes = [len(frame) for frame in sent]
    data = bytearray(wire_format.encode(sent, sizes, wire_format.bulk_of(sent, sizes, 200))[0])
    for position, value in damage:
        data[position % len(data)] = value
    try:
        parsed = parse(bytes(data))
    except wire_format.BadRecord:
        return
    if parsed:
        (frames, awaited), (_, count, size) = parsed, wire_format.PREFIX.unpack_from(data)
        assert (len(frames), sum(map(len, frames))) == (count, size - 8 * count)
        assert all(0 < size <= 2**46 and not frames[index] for index, _, size in awaited)


@given(st.binary(min_size=16, max_size=64).filter(lambda noise: not noise.startswith(b"ibs")))
def test_noise_is_refused(noise):
    with pytest.raises(wire_format.BadRecord):
        parse(noise)


@pytest.mark.parametrize(
    ("kind", "count", "body"),
    [
        (wire_format.MESSAGE, 0, b""),
        (wire_format.MESSAGE, 2, bytes(8)),
        (wire_format.MESSAGE, 1, struct.pack("<Q", 5) + b"four"),
        (wire_format.MESSAGE, 1, struct.pack("<Q", 2 << 62)),
        (wire_format.MESSAGE, 1, struct.pack("<Q", 2 << 62 | 2**50)),
        (wire_format.HELLO, 0, bytes(24)),
        (wire_format.HELLO, 1, bytes(40)),
    ],
)
def test_impossible_records_are_refused(kind, count, body):
    with pytest.raises(wire_format.BadRecord):
        parse(wire_format.PREFIX.pack(kind, count, len(body)) + body)
