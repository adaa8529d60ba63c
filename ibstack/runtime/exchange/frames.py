"""The shards of a pandas shuffle: rows are sorted once, by their sender, and each shard is one Arrow record batch.

A prelude is the start of an Arrow stream, with the schema and the dictionaries. So the shards that follow the same
prelude are decoded as one stream. Rows keep the order of their inputs, and their order within each, as in Dask.
"""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy
import pandas
import pyarrow
import pyarrow.compute
from dask.dataframe.dispatch import from_pyarrow_table_dispatch
from dask.utils import is_dataframe_like
from pandas.core.dtypes.cast import find_common_type

from ibstack.runtime.exchange.batches import Batch, Layout, batches_of
from ibstack.runtime.exchange.store import OutputReader, Shard

# Up to here Arrow sorts by counting. It also reuses its memory, where each of NumPy's arrays has to be faulted in.
_MOST_COUNTED = 4096


def _prelude_of(table: Any) -> bytes:
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_batch(table.to_batches()[0].slice(0, 0))
        size = sink.tell()  # without the mark that ends a stream
    return bytes(sink.getvalue()[:size])


def _stable_order(ranks: Any, count: int) -> tuple[Any, list[int]]:
    """The rows in the order of their ranks; and where each rank starts in that order, and where the last ends."""
    if count <= _MOST_COUNTED:
        order = pyarrow.compute.array_sort_indices(ranks)
    else:
        order = pyarrow.array(ranks.argsort(kind="stable"))
    ordered = pyarrow.array(ranks).take(order).to_numpy()
    return order, ordered.searchsorted(numpy.arange(count + 1, dtype=ranks.dtype)).tolist()


class FrameShards:
    def __init__(self, meta: Any, column: str, layout: Layout, inputs: int, *, drop_column: bool):
        """`column` has each row's output."""
        self.least_inputs = inputs
        self._column, self._drop_column, self._columns = column, drop_column, set(meta.columns)
        self._meta = meta.drop(columns=column) if drop_column else meta
        self._dtypes = dict(self._meta.dtypes.items())
        self._is_all_numpy = all(isinstance(dtype, numpy.dtype) for dtype in (*self._dtypes.values(), meta.index.dtype))
        self._slots = {node: len(outputs) for node, outputs in layout.outputs.items()}
        self._wanted = [output for outputs in layout.outputs.values() for output in outputs]
        """A row's rank is the place of its output here. One beyond the last is for rows that no output wants."""
        self._ranks = numpy.full(max(self._wanted) + 1, len(self._wanted), numpy.min_scalar_type(len(self._wanted)))
        self._ranks[self._wanted] = range(len(self._wanted))

    def _ranks_of(self, outputs: Any) -> Any:
        if outputs.dtype.kind in "iu" and len(outputs) and outputs.min() >= 0 and outputs.max() < len(self._ranks):
            return pyarrow.array(self._ranks).take(outputs).to_numpy()
        found = pandas.Index(self._wanted).get_indexer(outputs)
        return numpy.where(found < 0, len(self._wanted), found).astype(self._ranks.dtype)

    def split(self, frame: Any, number: int) -> dict[str, Iterator[Batch]]:
        """Returns the batches for each node. Each gets one, if only an empty one, so that it can tell that it has every input."""
        if not is_dataframe_like(frame):
            raise TypeError(f"A partition must be a DataFrame, and this one is a {type(frame).__name__}.")
        if set(frame.columns) != self._columns:
            raise ValueError(f"A partition has the columns {list(frame.columns)}, and its meta has {self._columns}.")
        ranks = self._ranks_of(frame[self._column].to_numpy())
        if not (keep := ranks < len(self._wanted)).any():
            return {node: batches_of(number, b"", range(slots), ()) for node, slots in self._slots.items()}
        if not keep.all():
            frame, ranks = frame[keep], ranks[keep]
        order, edges = _stable_order(ranks, len(self._wanted))
        counts = [stop - start for start, stop in pairwise(edges)]
        table = pyarrow.Table.from_pandas(frame, preserve_index=True, nthreads=1)
        if self._drop_column:
            table = table.remove_column(frame.columns.get_loc(self._column))
        table = pyarrow.compute.take(table, order, boundscheck=False).unify_dictionaries().combine_chunks()
        prelude = _prelude_of(table)
        whole, *more = table.to_batches()  # Only a column of over 2 GiB makes more.

        def encode(rank: int) -> memoryview:
            if more:
                return memoryview(b"".join(b.serialize() for b in table.slice(edges[rank], counts[rank]).to_batches()))
            return memoryview(whole.slice(edges[rank], counts[rank]).serialize()).cast("B")

        def shards(first: int, slots: int) -> Iterator[tuple[int, memoryview]]:
            return ((slot, encode(first + slot)) for slot in range(slots) if counts[first + slot])

        firsts = accumulate(self._slots.values(), initial=0)
        return {
            node: batches_of(number, prelude, range(slots), shards(first, slots))
            for (node, slots), first in zip(self._slots.items(), firsts, strict=False)
        }

    def join(self, reader: OutputReader, index: int) -> Any:
        shards = [shard for shard in map(reader.find, reader.inputs()) if shard.size]
        if not shards:
            return self._meta.copy()
        alike = groupby(shards, key=lambda shard: shard.batch.prelude_digest)
        table = pyarrow.concat_tables([_read(reader, list(group)) for _, group in alike], promote_options="permissive")
        if not self._is_all_numpy:  # pandas would keep the many small chunks, and with them the whole stream.
            table = table.combine_chunks()
        return self._with_meta_dtypes(from_pyarrow_table_dispatch(self._meta, table, use_threads=False))

    def _with_meta_dtypes(self, frame: Any) -> Any:
        """Dask's own rules for what a trip through Arrow has changed."""
        changes = {}
        for name, found in frame.dtypes.items():
            promised = self._dtypes[name]
            if found == promised or all(isinstance(dtype, pandas.CategoricalDtype) for dtype in (found, promised)):
                continue
            are_strings = all(isinstance(dtype, pandas.StringDtype) for dtype in (found, promised))
            changes[name] = promised if are_strings else find_common_type([found, promised])
        return frame.astype(changes) if changes else frame


def _read(reader: OutputReader, shards: list[Shard]) -> Any:
    """Reads shards that have the same prelude into one table."""
    prelude = reader.prelude(shards[0])
    stream = pyarrow.allocate_buffer(len(prelude) + sum(shard.size for shard in shards))
    view, position = memoryview(stream).cast("B"), len(prelude)
    view[:position] = prelude
    for shard in shards:
        reader.read(shard, view[position:])
        position += shard.size
    return pyarrow.ipc.open_stream(stream, options=pyarrow.ipc.IpcReadOptions(use_threads=False)).read_all()
