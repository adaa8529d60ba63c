"""Bare bytes on any Dask connection, which on tls-ucx between nodes land in a buffer of the receiver's choice.

Both ends must know from an earlier message that they come next, and how many they are.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeGuard

from distributed.comm import Comm
from distributed.core import ConnectionPool, Status
from distributed.protocol import to_serialize

from ibstack.comm.connection import TlsUcx
from ibstack.comm.endpoints import current_ucx
from ibstack.comm.messages import fill

_SIZE_STEP = 2**20


def _is_direct(comm: Comm) -> TypeGuard[TlsUcx]:
    return isinstance(comm, TlsUcx) and comm.speaks_records


def uses_rdma(comm: Comm) -> bool:
    return _is_direct(comm) and comm.may_use_network


def spare_buffer(size: int) -> memoryview:
    """Sizes are rounded up, so that the pool's buffers fit again."""
    return current_ucx().buffers.take(size + -size % _SIZE_STEP)[:size]


async def send(comm: Comm, views: Sequence[memoryview]) -> None:
    """The views must stay as they are until the peer has answered."""
    if _is_direct(comm):
        comm.write_frames(list(views), [len(view) for view in views])
    else:
        await comm.write([to_serialize(view) for view in views])


async def answer(comm: Comm, data: memoryview) -> Status:
    """What a handler returns. The caller gets an ordinary reply first, so that an error can take its place."""
    await comm.write({"status": "OK"})
    await send(comm, [data])
    return Status.dont_reply


@asynccontextmanager
async def borrowed(pool: ConnectionPool, address: str) -> AsyncIterator[Comm]:
    """After an error it is not used again, since bytes may still be on their way."""
    comm = await pool.connect(address)
    try:
        yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        pool.reuse(address, comm)


async def receive(comm: Comm, target: memoryview) -> None:
    if _is_direct(comm):
        await comm.read_into(target)
    else:
        fill(target, await comm.read())
