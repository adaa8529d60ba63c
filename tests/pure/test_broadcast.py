"""A broadcast's bytes, and the order in which nodes fetch them."""

import asyncio
import pickle
from collections import Counter
from types import SimpleNamespace

import dask.array
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ibstack.comm import bulk
from ibstack.core.errors import InputError
from ibstack.runtime.broadcast.origin import SCHEDULER, Origin
from ibstack.runtime.broadcast.packing import pack, pieces_of, starts_of, unpack

ROWS = 2**21
NUMBERS = np.arange(ROWS)


def are_alike(one, other):
    return (type(one), one.dtype) == (type(other), other.dtype) and bool(np.all(one == other))


class Tides(np.ndarray):
    pass


class Measured(np.ndarray):
    def __reduce__(self):
        return measured, (np.asarray(self), self.unit)


def measured(values, unit):
    array = values.view(Measured)
    array.unit = unit
    return array


@pytest.mark.parametrize(
    ("value", "equal"),
    [
        (NUMBERS, np.array_equal),
        (NUMBERS[::3], np.array_equal),
        (NUMBERS.reshape(2**10, -1).T, np.array_equal),
        (NUMBERS.astype("M8[s]")[::2], np.array_equal),
        (np.rec.fromarrays([NUMBERS, NUMBERS.astype("M8[s]")], names="n,when")[::2], are_alike),
        (NUMBERS.astype([("when", ">m8[s]")]).reshape(2**10, -1).T, are_alike),
        (np.array(["ebb", "flood"] * 9999).view(Tides), are_alike),
        (np.zeros(3, []), are_alike),
        (np.array(np.datetime64("2026-01-01")), are_alike),
        (pd.DataFrame({"n": NUMBERS, "when": pd.to_datetime(NUMBERS, unit="s")}), pd.DataFrame.equals),
        (pa.table({"n": NUMBERS}), pa.Table.equals),
        (b"tide" * ROWS, bytes.__eq__),
        (b"", bytes.__eq__),
    ],
    ids=range(13),
)
def test_the_bulk_of_an_object_stays_out_of_its_pickle(value, equal):
    parts = pack(value)
    sizes = [len(part) for part in parts]
    whole = bytearray(starts_of(sizes)[-1])
    for piece in pieces_of(parts):
        for start, data in piece:
            whole[start : start + len(data)] = data
    back = unpack(memoryview(whole).toreadonly(), sizes)
    assert sizes[0] < 4096
    assert equal(value, bytes(back) if isinstance(value, bytes) else back) is True


def test_copies_double_each_round_and_a_dead_fetcher_frees_its_source():
    async def rounds():
        origin, nodes = Origin(), [f"node-{number}" for number in range(16)]
        scheduler = SimpleNamespace(handlers={}, workers=dict.fromkeys(nodes))
        await origin.start(scheduler)
        origin.begin("key", [10], "client")
        turns = {node: asyncio.ensure_future(origin.take_turn("key", node)) for node in nodes}
        await asyncio.sleep(0.01)
        del scheduler.workers[nodes[0]], turns[nodes[0]]
        origin.remove_worker(scheduler, nodes[0])
        sources = []
        while turns:
            await asyncio.sleep(0.01)
            begun = {node: turns.pop(node).result() for node in list(turns) if turns[node].done()}
            sources.append(Counter(begun.values()))
            for node in begun:
                origin.end_turn("key", node, succeeded=True)
        origin.restart(scheduler)
        return sources

    sources = asyncio.run(rounds())
    assert [len(busy) for busy in sources] == [busy.total() for busy in sources] == [1, 2, 4, 8]
    assert sources[0] == {SCHEDULER: 1}


def test_a_node_reads_a_range_as_soon_as_all_before_its_end_has_been_uploaded(monkeypatch):
    async def answer(comm, data):
        return bytes(data)

    monkeypatch.setattr(bulk, "answer", answer)
    monkeypatch.setattr(bulk, "spare_buffer", lambda size: memoryview(bytearray(size)))

    async def upload():
        origin, scheduler = Origin(), SimpleNamespace(handlers={}, workers={}, tasks={})
        await origin.start(scheduler)
        origin.begin("key", [3, 0, 64, 5], "client")
        early, late = (asyncio.ensure_future(origin.read(None, "key", start, 66)) for start in (0, 126))
        origin.write("key", [(64, b"b" * 64)])
        await asyncio.sleep(0.01)
        assert not early.done()
        origin.write("key", [(0, b"aaa")])
        assert await asyncio.wait_for(early, 5) == b"aaa".ljust(64, b"\0") + b"bb"
        assert not late.done()
        origin.remove_client(scheduler, "client")
        assert "ValueFreed" in (await asyncio.wait_for(late, 5))["exception_text"]

    asyncio.run(upload())


def test_an_array_with_a_pickle_of_its_own_keeps_its_state():
    pickled, *buffers = pack(measured(NUMBERS, "m"))
    assert pickle.loads(pickled, buffers=buffers).unit == "m"


def test_a_masked_array_is_shared_and_read_only():
    parts = pack(np.ma.masked_less(NUMBERS, 4))
    whole = b"".join(bytes(part).ljust(len(part) + -len(part) % 64) for part in parts)
    back = unpack(memoryview(whole), [len(part) for part in parts])
    assert (len(parts[0]) < 4096, back.count(), back.sum()) == (True, ROWS - 4, NUMBERS[4:].sum())
    with pytest.raises(ValueError, match="read-only"):
        back[0] = 5


@pytest.mark.parametrize("value", [dask.array.ones(4), {"inside": [dask.delayed(1)]}], ids=["bare", "nested"])
def test_what_dask_has_yet_to_compute_is_refused(value):
    with pytest.raises(InputError, match="takes data"):
        pack(value)
