"""`ibstack.broadcast`."""

from __future__ import annotations

import uuid
from pickle import PickleBuffer
from typing import Any

from distributed import Client, Future, get_client
from distributed.protocol.serialize import ToPickle

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.units import format_size
from ibstack.runtime.broadcast.holder import KEY_PREFIX, Holder, open_here
from ibstack.runtime.broadcast.origin import Origin
from ibstack.runtime.broadcast.packing import move_all, pack, pieces_of


def broadcast(obj: object, client: Client | None = None) -> Future[Any]:
    """A Future of `obj` for tasks to take, of which each node holds one read-only copy. Await it on an asynchronous client.

    The buffers of NumPy, pandas and Arrow objects are shared; each worker unpickles the rest, so a task must copy
    the value before it changes it. A bare bytes or bytearray arrives as a memoryview. It returns once the scheduler has
    the data, and the copies are freed with the Future.
    """
    if isinstance(obj, Client) or not isinstance(client, Client | None):
        raise InputError("broadcast takes the data first, and then a Client.", "call broadcast(data, client).")
    try:
        client = client or get_client()
    except ValueError:
        raise InputError("broadcast needs a client.", "connect first, or pass one as `client`.") from None
    future: Future[Any] = client.sync(_send, client, pack(obj))
    return future


async def _send(client: Any, parts: list[memoryview]) -> Future[Any]:
    key, sizes = KEY_PREFIX + uuid.uuid4().hex, [len(part) for part in parts]
    await client.register_plugin(Origin())
    await client.register_plugin(Holder())
    try:
        await client.scheduler.ibstack_broadcast_begin(key=key, sizes=sizes, client=client.id)
    except OSError as error:
        if not error.errno:  # a lost connection
            raise
        raise IbstackError(
            f"the scheduler cannot keep {format_size(sum(sizes))} in its scratch space: {error.strerror}.",
            "set `scratch` to a folder with more room.",
        ) from None

    async def write(piece: list[tuple[int, memoryview]]) -> None:
        slices = [(start, PickleBuffer(data)) for start, data in piece]
        await client.scheduler.ibstack_broadcast_write(key=key, piece=ToPickle(slices))

    # An argument that equals a key would be taken for that task's result.
    future: Future[Any] = client.submit(open_here, key.removeprefix(KEY_PREFIX), key=key)
    try:
        await move_all(pieces_of(parts), write)
    except BaseException:
        future.release()  # Or its task would wait for the rest, for as long as a traceback holds the Future.
        raise
    return future
