"""Both ends of a connection, in this process or with the far end in another."""

import asyncio
import os
import pickle
import sys
from contextlib import asynccontextmanager, suppress
from functools import cache

import numpy as np
from distributed import Security
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize

from tests.lab.accounts import REPOSITORY

MIB = 2**20


@cache
def security():
    return Security.temporary()


def listener(handle, **options):
    return listen("tls-ucx://127.0.0.1", handle, **security().get_listen_args("scheduler"), **options)


def dial(address, **options):
    return connect(address, **security().get_connection_args("client"), **options)


def block(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def carrying(*arrays):
    return [to_serialize(array) for array in arrays]


@asynccontextmanager
async def pair(**listen_options):
    accepted = asyncio.Queue()
    async with listener(accepted.put, **listen_options) as server:
        ends = await dial(server.contact_address), await accepted.get()
        try:
            yield ends
        finally:
            for end in ends:
                end.abort()


async def exchange(comm, array):
    await comm.write(carrying(array))
    return (await comm.read())[0]


async def echo(comm):
    with suppress(CommClosedError):
        while True:
            await comm.write(await comm.read())


@asynccontextmanager
async def echo_process(module=__name__, *arguments):
    """Yields the process and its address."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        module,
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=REPOSITORY,
    )
    try:
        process.stdin.write(pickle.dumps(security()))
        yield process, (await process.stdout.readline()).decode().strip()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def serve_echo(keys):
    async with listen("tls-ucx://127.0.0.1", echo, deserialize=False, **keys.get_listen_args("scheduler")) as server:
        print(server.contact_address, flush=True)
        os.dup2(2, 1)
        await asyncio.to_thread(sys.stdin.buffer.read)  # ends with the test, however that ends


if __name__ == "__main__":
    asyncio.run(serve_echo(pickle.load(sys.stdin.buffer)))
