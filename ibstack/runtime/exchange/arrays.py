"""The shards of a rechunk.

Those of a plain NumPy array are its bare bytes, which are read straight into the new chunk. Any other array's shards
are pickled, and joined by Dask: masked, sparse and object arrays, and chunks whose size is not known beforehand.
"""

import mmap
import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any

import cloudpickle
import numpy
from dask.array.core import concatenate3
from dask.array.rechunk import old_to_new

from ibstack.runtime.exchange.batches import Batch, Layout, Piece, batches_of
from ibstack.runtime.exchange.store import OutputReader, Shard

Index = tuple[int, ...]
Chunks = Sequence[Sequence[Any]]
_PICKLED = b""
_SIZES_TO_POPULATE = range(2**18, 2**22)


def _as_raw_items(array: Any) -> Any:
    """The same memory as a type that is quick to copy, and that has a buffer, which times have not."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _bytes_of(contiguous: Any) -> memoryview:
    return memoryview(contiguous.reshape(-1).view("u1"))


def _piece(shard: Any) -> Piece:
    return _bytes_of(shard) if shard.flags.c_contiguous else shard


class ArrayShards:
    least_inputs = 0
    """How many inputs a node must have. It gets only those that its chunks overlap, and each chunk checks for its own."""

    def __init__(self, old: Chunks, new: Chunks, layout: Layout):
        self._old, self._new, self._layout = old, new, layout
        self._strides = [prod(map(len, old[axis + 1 :])) for axis in range(len(old))]
        # Where the new chunks of an axis are all empty, Dask makes up one more.
        self._sources = [axis[: len(chunks)] for axis, chunks in zip(old_to_new(old, new), new, strict=True)]
        """For each axis and each new chunk on it: the old chunks that it takes from, and their slices."""
        self._targets: list[list[list[tuple[int, slice]]]] = [[[] for _ in axis] for axis in old]
        for targets, axis in zip(self._targets, self._sources, strict=True):
            for new_index, sources in enumerate(axis):
                for old_index, part in sources:
                    targets[old_index].append((new_index, part))

    def split(self, chunk: Any, index: Index) -> dict[str, Iterator[Batch]]:
        """Returns the batches for each node."""
        targets = [axis[i] for axis, i in zip(self._targets, index, strict=True)]
        outputs = product(*([new_index for new_index, _ in axis] for axis in targets))
        parts = product(*([part for _, part in axis] for axis in targets))
        by_node: dict[str, list[tuple[int, tuple[slice, ...]]]] = {}
        for output, part in zip(outputs, parts, strict=True):
            node, slot = self._layout.places[output]
            by_node.setdefault(node, []).append((slot, part))

        shape = tuple(axis[i] for axis, i in zip(self._old, index, strict=True))
        is_plain = (
            type(chunk) is numpy.ndarray and chunk.shape == shape and chunk.itemsize and not chunk.dtype.hasobject
        )
        prelude = pickle.dumps(chunk.dtype) if is_plain else _PICKLED
        source = _as_raw_items(chunk) if is_plain else chunk

        def encode(part: tuple[slice, ...]) -> Piece:
            return _piece(source[part]) if is_plain else memoryview(cloudpickle.dumps(source[part], protocol=5))

        number = sum(i * stride for i, stride in zip(index, self._strides, strict=True))
        return {
            node: batches_of(
                number, prelude, range(shards[0][0], shards[-1][0] + 1), ((slot, encode(part)) for slot, part in shards)
            )
            for node, shards in by_node.items()
        }

    def join(self, reader: OutputReader, index: Index) -> Any:
        sources = [axis[i] for axis, i in zip(self._sources, index, strict=True)]
        steps = ([i * stride for i, _ in axis] for axis, stride in zip(sources, self._strides, strict=True))
        shards = [reader.find(sum(step)) for step in product(*steps)]
        samples = {shard.batch.prelude_digest: shard for shard in shards}
        preludes = {digest: reader.prelude(shard) for digest, shard in samples.items()}
        dtypes = {digest: pickle.loads(prelude) for digest, prelude in preludes.items() if prelude != _PICKLED}
        if len(dtypes) == len(preludes) and len(set(dtypes.values())) == 1:
            return _read_plain(reader, shards, sources, next(iter(dtypes.values())))

        nested = numpy.empty(len(shards), object)
        for at, (shard, parts) in enumerate(zip(shards, product(*sources), strict=True)):
            data = bytearray(shard.size)
            reader.read(shard, memoryview(data))
            if (dtype := dtypes.get(shard.batch.prelude_digest)) is None:
                nested[at] = pickle.loads(data)
            else:
                nested[at] = numpy.ndarray([part.stop - part.start for _, part in parts], dtype, data)
        return concatenate3(nested.reshape([len(axis) for axis in sources]).tolist())


def _new_chunk(shape: list[int], dtype: Any) -> Any:
    """Its pages are faulted in together, which costs half as much as one by one. Larger chunks get huge pages from NumPy."""
    if (size := prod(shape) * dtype.itemsize) not in _SIZES_TO_POPULATE:
        return numpy.empty(shape, dtype)
    return numpy.ndarray(shape, dtype, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def _read_plain(reader: OutputReader, shards: list[Shard], sources: list[list[tuple[int, slice]]], dtype: Any) -> Any:
    edges = [list(accumulate((part.stop - part.start for _, part in axis), initial=0)) for axis in sources]
    chunk = _new_chunk([axis[-1] for axis in edges], dtype)
    target, spare = _as_raw_items(chunk), None
    for shard, place in zip(shards, product(*(list(map(slice, axis, axis[1:])) for axis in edges)), strict=True):
        part = target[place]
        if part.flags.c_contiguous:
            reader.read(shard, _bytes_of(part))
            continue
        if spare is None:
            spare = _bytes_of(numpy.empty(max(shard.size for shard in shards), "u1"))
        reader.read(shard, spare)
        part[...] = numpy.ndarray(part.shape, part.dtype, spare)
    return chunk
