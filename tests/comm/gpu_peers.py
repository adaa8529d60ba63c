"""What test_gpu_memory.py runs in a process that has the stand-ins for a GPU: `-m tests.comm.gpu_peers SCENARIO`."""

import asyncio
import ctypes
import json
import os
import pickle
import sys

import cupy
import numpy as np
import rmm
from distributed.comm import CommClosedError, listen

from ibstack.comm import endpoints, gpu_memory, transports
from ibstack.comm.gpu_transfer_check import why_not_gpu_memory
from tests.comm.peers import MIB, block, carrying, dial, echo_process, exchange


def counted(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}").value


def gpu_echo(*options):
    return echo_process(__spec__.name, "serve", *options)


async def serve(*options):
    async def echo(comm):
        try:
            while True:
                await comm.write(carrying(*await comm.read()))
        except CommClosedError:
            return

    async def pass_on(comm):
        await comm.write(await comm.read())

    gpu_memory.is_enabled &= "host" not in options
    keys, is_scheduler = pickle.load(sys.stdin.buffer).get_listen_args("scheduler"), "scheduler" in options
    handle = pass_on if is_scheduler else echo
    async with listen("tls-ucx://127.0.0.1", handle, deserialize=not is_scheduler, **keys) as server:
        print(server.contact_address, flush=True)
        os.dup2(2, 1)
        await asyncio.to_thread(sys.stdin.buffer.read)


async def mixed_message(*options):
    wanted = [block(MIB), block(1), block(0), np.asfortranarray(block(6000).view("f4").reshape(30, 50)), block(MIB, 1)]
    sent = [*map(cupy.asarray, wanted[:-1]), wanted[-1], rmm.DeviceBuffer.to_device(b"tide")]
    async with gpu_echo(*options) as (_, address):
        comm, before = await dial(address), counted("bytes_to_host")
        await comm.write(carrying(*sent))
        back = await comm.read()
        through_host = counted("bytes_to_host") - before
        await comm.close()
    same = [cupy.asnumpy(got, order="A").tobytes() == array.tobytes() for got, array in zip(back, wanted, strict=False)]
    return {
        "intact": all(same) and list(map(type, back)) == list(map(type, sent)) and back[-1].tobytes() == b"tide",
        "through host": through_host > 0,
        "by IPC": counted("bytes_between_gpus") >= MIB,
    }


async def busy_stream_and_reused_memory():
    async with gpu_echo() as (_, address):
        comm, results = await dial(address), []
        for seed in range(3):
            array = cupy.asarray(block(MIB, 99))
            array.set(block(MIB, seed), stream=cupy.cuda.Stream(non_blocking=True))
            await comm.write(carrying(array))
            del array
            cupy.asarray(block(MIB, 98))  # CuPy's pool would give it that memory, if it were free.
            results.append(bool(((await comm.read())[0].get() == block(MIB, seed)).all()))
        await comm.close()
        return results


async def killed_peers():
    array, outcomes = cupy.asarray(block(8 * MIB)), []
    async with gpu_echo() as (_, lasting):
        survivor = await dial(lasting)
        for pause in (0, 0.01, 0.05):
            async with gpu_echo() as (process, address):
                comm = await dial(address)
                await exchange(comm, array)
                asyncio.get_running_loop().call_later(pause, process.kill)
                try:
                    while True:
                        assert (await exchange(comm, array)).tobytes() == array.tobytes()
                except CommClosedError:
                    outcomes.append((await exchange(survivor, array)).tobytes() == array.tobytes())
        await survivor.close()
    await asyncio.sleep(0.1)
    return [*outcomes, len(endpoints.current_ucx().links)]


async def refused_link():
    async with gpu_echo() as (_, address):
        comm, array = await dial(address), cupy.asarray(block(MIB))

        def fail(peer):
            raise endpoints.libucp.UcxError("no way")

        endpoints.current_ucx().new_link = fail
        try:
            await exchange(comm, array)
        except CommClosedError:
            comm = await dial(address)
        await comm.write(carrying(array))
        return counted("bytes_to_host") > MIB


async def trial():
    return why_not_gpu_memory()


if __name__ == "__main__":
    transports.gpudirect_by = lambda _: os.environ.get("STAND_IN_GPUDIRECT", "")
    why_not_gpu_memory()
    print(json.dumps(asyncio.run(asyncio.wait_for(globals()[sys.argv[1]](*sys.argv[2:]), 100))))
