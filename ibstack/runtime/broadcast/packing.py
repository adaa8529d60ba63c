"""An object as one run of bytes: its pickle, and then its buffers, which are used where they lie."""

import asyncio
import copyreg
import io
import pickle
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import cloudpickle
from distributed import Future

from ibstack.core.errors import InputError

PIECE_BYTES = 8 * 2**20
_PIECES_AT_ONCE = 3
_ALIGNMENT = 64
Piece = TypeVar("Piece")


def _masked(data: Any, options: dict[str, Any]) -> Any:
    import numpy.ma

    return numpy.ma.MaskedArray(data, **options)


def _is_pickled_as(kind: type, base: type) -> bool:
    """A subclass with a pickle of its own has state that a view would lose."""
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    is_alike = issubclass(kind, base) and all(getattr(kind, hook) is getattr(base, hook) for hook in hooks)
    return is_alike and kind not in copyreg.dispatch_table


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """NumPy would put times, masks, subclasses and arrays with gaps into the pickle, which each worker copies."""
        if isinstance(obj, Future) or hasattr(type(obj), "__dask_graph__"):
            raise InputError(f"broadcast takes data, and this holds Dask's {type(obj).__name__}.", "compute it first.")
        numpy, masked = sys.modules.get("numpy"), sys.modules.get("numpy.ma")
        if masked and type(obj) is masked.MaskedArray:
            options = {"mask": obj.mask, "fill_value": obj.fill_value, "hard_mask": obj.hardmask}
            return _masked, (obj.data, options)
        if numpy and _is_pickled_as(type(obj), numpy.ndarray) and not obj.dtype.hasobject and obj.itemsize:
            if type(obj) is not numpy.ndarray:
                return numpy.ndarray.view, (numpy.asarray(obj), obj.dtype, type(obj))
            if obj.dtype.kind in "mM" or obj.dtype.names:
                return numpy.ndarray.view, (obj.view(f"V{obj.itemsize}"), obj.dtype)
            if not obj.flags.forc:
                return numpy.ascontiguousarray(obj).__reduce_ex__(5)
        return super().reducer_override(obj)


def pack(obj: object) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    stream = io.BytesIO()
    # Python cannot make bytes that lie in shared memory, so they come back as a view.
    shareable = pickle.PickleBuffer(obj) if isinstance(obj, bytes | bytearray) else obj
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(shareable)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Where each part starts, and lastly the size of the whole."""
    return list(accumulate(map(padded, sizes), initial=0))


def pieces_of(parts: Sequence[memoryview]) -> Iterator[list[tuple[int, memoryview]]]:
    """Each is a message's worth of slices, with their places in the whole."""
    piece, size = [], 0
    for part, start in zip(parts, starts_of([len(part) for part in parts]), strict=False):
        for offset in range(0, len(part), PIECE_BYTES):
            piece.append((start + offset, part[offset : offset + PIECE_BYTES]))
            size += len(piece[-1][1])
            if size >= PIECE_BYTES:
                yield piece
                piece, size = [], 0
    if piece:
        yield piece


def unpack(whole: memoryview, sizes: Sequence[int]) -> Any:
    pickled, *buffers = (whole[start : start + size] for start, size in zip(starts_of(sizes), sizes, strict=False))
    return pickle.loads(pickled, buffers=buffers)


async def move_all(pieces: Iterable[Piece], move: Callable[[Piece], Awaitable[object]]) -> None:
    """A few at a time, so that both ends stay busy. If one fails, none is still under way afterwards."""
    remaining = iter(pieces)

    async def take_turns() -> None:
        for piece in remaining:
            await move(piece)

    lanes = [asyncio.ensure_future(take_turns()) for _ in range(_PIECES_AT_ONCE)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for lane in lanes:
            lane.cancel()
        await asyncio.wait(lanes)
