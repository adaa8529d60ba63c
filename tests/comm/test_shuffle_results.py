"""The node's shuffle against Dask's own, on seeded random data. IBSTACK_TEST_SEEDS asks for more cases."""

import os
import time
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ibstack.runtime.exchange import batches, routing
from tests.comm.shuffle_cluster import running_nodes, with_shuffle

SEEDS = range(int(os.environ.get("IBSTACK_TEST_SEEDS", 10)))
WORDS = np.array(["", "a", "bc", "größe", "long " * 9], object)
COLUMNS = {
    "float": lambda dice, n: np.where(dice.random(n) < 0.2, np.nan, dice.random(n)).astype("f4"),
    "bool": lambda dice, n: dice.random(n) < 0.5,
    "nullable": lambda dice, n: pd.array(dice.choice([1, 2, None], n), "Int16"),
    "string": lambda dice, n: pd.array(dice.choice([*WORDS, None], n), "string[pyarrow]"),
    "python string": lambda dice, n: pd.array(dice.choice([*WORDS, None], n), "string[python]"),
    "object": lambda dice, n: pd.Series(dice.choice([*WORDS, None], n), dtype=object),
    "sometimes all None": lambda dice, n: pd.Series([dice.choice([b"x", None])] * n, dtype=object),
    "decimal": lambda dice, n: pd.Series([Decimal(int(k)) / 8 for k in dice.integers(0, 99, n)], dtype=object),
    "category": lambda dice, n: pd.Categorical(dice.choice([*WORDS, None], n), WORDS, ordered=True),
    "unknown category": lambda dice, n: pd.Categorical(dice.choice(WORDS, n), dice.permutation(WORDS)),
    "zoned": lambda dice, n: pd.to_datetime(dice.integers(0, 10**9, n), unit="s", utc=True).tz_convert("Asia/Kolkata"),
    "duration": lambda dice, n: dice.integers(0, 10**6, n).astype("m8[ms]"),
    "arrow": lambda dice, n: pd.array(dice.choice([1, 2, None], n).tolist(), pd.ArrowDtype(pa.int32())),
}
INDEXES = (
    lambda dice, n: pd.RangeIndex(n),
    lambda dice, n: pd.Index(dice.integers(0, 9, n), name="number"),
    lambda dice, n: pd.DatetimeIndex(dice.integers(0, 10**9, n).astype("M8[s]"), tz="UTC"),
)
OPERATIONS = (
    lambda frame, parts: frame.shuffle("key", npartitions=parts, shuffle_method="p2p"),
    lambda frame, parts: frame.merge(
        frame[["key", "row"]], on="key", how="outer", shuffle_method="p2p", broadcast=False
    ),
    lambda frame, parts: frame.set_index("row", divisions=[0, 40, 41, 2000, 10**5], shuffle_method="p2p"),
    lambda frame, parts: frame.shuffle("key", npartitions=parts + 2, shuffle_method="p2p").partitions[[0, parts]],
    lambda frame, parts: frame.sort_values("row", ascending=False, shuffle_method="p2p"),
    lambda frame, parts: frame.groupby("key").row.sum(split_out=parts + 1, shuffle_method="p2p").to_frame(),
)
ARRAYS = (
    lambda numbers: numbers.astype("f8"),
    lambda numbers: numbers.astype("M8[ns]"),
    lambda numbers: np.asfortranarray(numbers.astype(">i2")),
    lambda numbers: numbers.astype("U3"),
    lambda numbers: numbers.astype([("a", "i1"), ("b", "c16")]),
    lambda numbers: numbers.astype(str).astype(object),
    lambda numbers: np.ma.masked_array(numbers, numbers % 3 == 0, fill_value=7),
    lambda numbers: numbers % 2 == 0,
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        dask.config.set({"dataframe.convert-string": False}),
        running_nodes(tmp_path_factory.mktemp("stores")) as client,
    ):
        yield client


@pytest.fixture
def dice(seed, monkeypatch):
    """Odd seeds get batches so small that an input makes several, and that some travel alone."""
    if seed % 2:
        monkeypatch.setattr(batches, "BATCH_BYTES", 600)
        monkeypatch.setattr(batches, "_LEAST_UNCOPIED", 64)
        monkeypatch.setattr(routing, "_SMALL_BYTES", 500)
    return np.random.default_rng(seed)


def parts_of(client, collection):
    futures = client.compute(list(np.ravel(collection.to_delayed())))
    parts = client.gather(futures)
    del futures
    while client.cluster.scheduler.tasks:  # Or the next computation would be given these results.
        time.sleep(0.01)
    return parts


def random_frame(dice):
    names = dice.choice(list(COLUMNS), 6, replace=False).tolist()
    index = INDEXES[dice.integers(len(INDEXES))]

    def partition(number, rows):
        columns = {"key": dice.integers(0, 12, rows), "row": dice.permutation(rows) + 1000 * number}
        return pd.DataFrame(columns | {name: COLUMNS[name](dice, rows) for name in names}).set_axis(index(dice, rows))

    sizes = dice.permutation([0, 1, 30, *dice.integers(0, 60, dice.integers(3))])
    parts = [partition(number, rows) for number, rows in enumerate(sizes)]
    meta = dd.utils.clear_known_categories(parts[0][:0], [name for name in names if name == "unknown category"])
    return dd.from_map(parts.__getitem__, range(len(parts)), meta=meta, enforce_metadata=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_dataframes_match_in_values_order_and_dtypes(client, dice, seed):
    shuffled = OPERATIONS[seed % len(OPERATIONS)](random_frame(dice), int(dice.integers(2, 9)))
    ours, dasks = (with_shuffle(client, kind, lambda: parts_of(client, shuffled)) for kind in ("node", "dask"))
    for own, stock in zip(ours, dasks, strict=True):
        if "unknown category" in own:  # Dask lists those in the order in which the shards happen to arrive.
            own["unknown category"] = own["unknown category"].cat.reorder_categories(
                stock["unknown category"].cat.categories
            )
        pd.testing.assert_frame_equal(own, stock, check_exact=True, check_index_type=True)


def random_chunks(dice, length, count):
    """Uneven, and some are empty."""
    return tuple(np.diff([0, *sorted(dice.integers(1, length, count - 1)), length]).tolist())


@pytest.mark.parametrize("seed", SEEDS)
def test_arrays_match_in_values_chunks_and_types(client, dice, seed):
    shape = dice.integers(3, 12, dice.integers(2, 4))
    whole = ARRAYS[seed % len(ARRAYS)](dice.integers(0, 999, shape))
    old = (random_chunks(dice, shape[0], 5), (int(shape[1]),), *(random_chunks(dice, n, 2) for n in shape[2:]))
    new = ((int(shape[0]),), random_chunks(dice, shape[1], 4), *(random_chunks(dice, n, 2) for n in shape[2:]))
    rechunked = da.from_array(whole, old, asarray=False).rechunk(new, method="p2p", block_size_limit=1)
    ours, dasks = (with_shuffle(client, kind, lambda: parts_of(client, rechunked)) for kind in ("node", "dask"))
    for own, stock, place in zip(ours, dasks, da.core.slices_from_chunks(rechunked.chunks), strict=True):
        assert (type(own), own.shape, own.flags.writeable) == (type(stock), stock.shape, True)
        # Pickling an array with gaps makes its byte order native, so the inputs already come in both orders.
        assert np.can_cast(own.dtype, stock.dtype, "equiv")
        assert own.tolist() == stock.tolist() == whole[place].tolist()


def test_big_endian_chunks_stay_so(client):
    rechunked = da.arange(60, chunks=12).reshape(5, 12).astype(">i2").rechunk((5, 3), method="p2p", block_size_limit=1)
    parts = with_shuffle(client, "node", lambda: parts_of(client, rechunked))
    assert {part.dtype.str for part in parts} == {">i2"}
    assert np.hstack(parts).ravel().tolist() == list(range(60))


def test_numpys_strings_and_a_layer_of_empty_chunks_on_which_dasks_own_fails(client):
    whole = np.arange(60).reshape(3, 4, 5).astype(np.dtypes.StringDType())
    rechunked = da.from_array(whole, (3, 4, (4, 1))).rechunk((3, 1, (1, 1, 0, 3)), method="p2p", block_size_limit=1)
    assert with_shuffle(client, "node", rechunked.compute).tolist() == whole.tolist()


def test_chunks_of_unknown_size_or_of_several_dtypes(client):
    whole = np.arange(120).reshape(12, 10)
    rows = da.from_array(whole, (4, 10))
    unknown = rows[rows[:, 0] % 20 == 0].rechunk((None, (3, 3, 4)), method="p2p")
    columns = da.from_array(whole, (3, 10)).map_blocks(
        lambda part: part.astype("i2") if part[0, 0] else part, dtype="i8"
    )
    mixed = columns.rechunk((12, 2), method="p2p", block_size_limit=1)
    assert with_shuffle(client, "node", unknown.compute).tolist() == whole[::2].tolist()
    assert with_shuffle(client, "node", mixed.compute).tolist() == whole.tolist()
