import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.comm import records

FRAMES = st.lists(st.tuples(st.integers(0, 2**17), st.sampled_from([bytes, bytearray])), min_size=1, max_size=12)


def parse(data):
    kind, count, size = records.parse_prefix(data[: records.PREFIX.size].ljust(records.PREFIX.size))
    body = memoryview(data[records.PREFIX.size :][:size])
    if len(body) < size:
        return None  # the reader would wait for more
    return records.parse_body(count, body) if kind == records.MESSAGE else records.Hello.decode(body)


@given(FRAMES, st.sampled_from([1, 1024, 2**16, math.inf]))
def test_a_record_gives_back_its_frames(shapes, threshold):
    sent = [kind([index]) * size for index, (size, kind) in enumerate(shapes)]
    sizes = [len(frame) for frame in sent]
    record, apart, large = records.encode(sent, sizes, records.bulk_of(sent, sizes, threshold))
    assert large == [frame for frame in sent if len(frame) >= threshold]
    frames, awaited = parse(record)
    for index, place, size in awaited:
        frames[index] = (large if place == records.BY_UCX else apart).pop(0)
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
    assert set(records.bulk_of(frames, list(map(len, frames)), threshold)) == bulk


@given(FRAMES, st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_record_is_refused_or_is_consistent(shapes, damage):
    sent = [kind(size % 300) for size, kind in shapes]
    sizes = [len(frame) for frame in sent]
    data = bytearray(records.encode(sent, sizes, records.bulk_of(sent, sizes, 200))[0])
    for position, value in damage:
        data[position % len(data)] = value
    try:
        parsed = parse(bytes(data))
    except records.BadRecord:
        return
    if parsed:
        (frames, awaited), (_, count, size) = parsed, records.PREFIX.unpack_from(data)
        assert (len(frames), sum(map(len, frames))) == (count, size - 8 * count)
        assert all(0 < size <= 2**46 and not frames[index] for index, _, size in awaited)


@given(st.binary(min_size=16, max_size=64).filter(lambda noise: not noise.startswith(b"ibs")))
def test_noise_is_refused(noise):
    with pytest.raises(records.BadRecord):
        parse(noise)


@pytest.mark.parametrize(
    ("kind", "count", "body"),
    [
        (records.MESSAGE, 0, b""),
        (records.MESSAGE, 2, bytes(8)),
        (records.MESSAGE, 1, struct.pack("<Q", 5) + b"four"),
        (records.MESSAGE, 1, struct.pack("<Q", 2 << 62)),
        (records.MESSAGE, 1, struct.pack("<Q", 2 << 62 | 2**50)),
        (records.HELLO, 0, bytes(24)),
        (records.HELLO, 1, bytes(40)),
    ],
)
def test_impossible_records_are_refused(kind, count, body):
    with pytest.raises(records.BadRecord):
        parse(records.PREFIX.pack(kind, count, len(body)) + body)
