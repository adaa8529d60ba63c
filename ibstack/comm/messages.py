"""What both kinds of tls-ucx connection share: Dask's messages as frames, and how a route is described."""

from contextlib import suppress
from typing import Any, NamedTuple

import dask.config
import msgpack
from dask.utils import parse_bytes
from distributed.comm.core import Comm, CommClosedError
from distributed.comm.tcp import TCP
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_memoryview, nbytes

from ibstack.comm import wire_format

HANDSHAKE_KEY = "tls-ucx"
_UNSPLIT = 2**62
_FIRST_BUFFER_BYTES = 4096

Frames = list[Any]


class Route(NamedTuple):
    """How one end's large frames travel."""

    medium: str
    lanes: list[tuple[str, str]]
    """Transports and their devices. Over the network it is UCX's own answer, once a frame has been sent."""
    obstacle: str


def configured_threshold() -> int | None:
    threshold = dask.config.get("ibstack", {}).get("threshold")
    return max(parse_bytes(threshold), 1) if threshold else None


class BulkPolicy(NamedTuple):
    """How a connection may move large frames."""

    may_use_ucx: bool
    needs_rdma: bool
    threshold: int | None


POLICY_OPTION = "ibstack_bulk_policy"
"""Among a connection's arguments. A process may be a client of several runs, each with its own."""


def configured_policy() -> BulkPolicy:
    return BulkPolicy(True, bool(dask.config.get("ibstack.require-rdma", False)), configured_threshold())


async def frames_of(comm: Comm, message: Any, serializers: Any, on_error: Any) -> tuple[Frames, list[int]]:
    """Returns the message's frames and their sizes."""
    # Most messages hold only msgpack's own types. Dask would make the same frame of them, but first walks them for their
    # size, and has 256 KiB mapped and unmapped for each. A msgpack before 1.1 takes no size, and so goes Dask's way too.
    with suppress(TypeError, ValueError, OverflowError, BufferError):
        frame = msgpack.packb(message, buf_size=_FIRST_BUFFER_BYTES)
        return [frame], [len(frame)]
    options = comm.handshake_options
    frames = await to_frames(
        message,
        allow_offload=comm.allow_offload,
        serializers=serializers,
        on_error=on_error,
        context={"sender": comm.local_info, "recipient": comm.remote_info, **options},
        # Only compressors need small pieces. A whole frame lands in its final buffer.
        frame_split_size=TCP.max_shard_size if options.get("compression") else _UNSPLIT,
    )
    return frames, [len(frame) if type(frame) is bytes else nbytes(frame) for frame in frames]


def fill(target: memoryview, frames: Frames) -> None:
    """Copies the frames into `target`, end to end. Frames that were received there need no copy."""
    views, position = [ensure_memoryview(frame) for frame in frames], 0
    if sum(map(len, views)) != len(target):
        raise wire_format.BadRecord(f"{sum(map(len, views))} bytes where {len(target)} were announced")
    for view in views:
        if view.obj is not target.obj:
            target[position : position + len(view)] = view
        position += len(view)


def size_on_the_wire(sizes: list[int]) -> int:
    return sum(sizes) + 8 * len(sizes) + wire_format.PREFIX.size


async def message_of(comm: Comm, frames: Frames, deserializers: Any) -> Any:
    try:
        return await from_frames(
            frames, deserialize=comm.deserialize, deserializers=deserializers, allow_offload=comm.allow_offload
        )
    except EOFError:
        comm.abort()
        raise CommClosedError("aborted stream on truncated data") from None
