"""When UCX starts, what it costs while idle, and what a death or a cancellation leaves behind."""

import asyncio
import gc
import os
import random
import signal
import weakref

import numpy as np
import psutil
import pytest
from distributed.comm import CommClosedError

from ibstack.comm.endpoints import current_ucx
from tests.comm.peers import MIB, block, carrying, dial, echo, echo_process, exchange, listener, pair


def has_ucx(process):
    return any("libucp" in mapping.path for mapping in psutil.Process(process.pid).memory_maps())


async def test_ucx_starts_with_the_first_large_frame_for_another_node(way):
    async with echo_process() as (process, address):
        comm = await dial(address)
        await exchange(comm, block(1000))
        assert not has_ucx(process)
        await exchange(comm, block(MIB))
        assert has_ucx(process) == (way == "network")
        await comm.close()


async def test_an_idle_process_is_never_woken(way):
    async with echo_process() as (process, address):
        comm = await dial(address)
        await exchange(comm, block(MIB))
        await asyncio.sleep(1)

        def activity():
            threads = [psutil.Process(thread.id) for thread in psutil.Process(process.pid).threads()]
            return [(thread.status(), thread.num_ctx_switches()) for thread in threads]

        before = activity()
        await asyncio.sleep(2)
        assert activity() == before
        assert {status for status, _ in before} == {psutil.STATUS_SLEEPING}
        await comm.close()


async def test_connections_to_a_peer_share_one_endpoint_which_closes_with_the_last(network):
    async with echo_process() as (process, address):

        async def descriptors_after_a_visit():
            comms = [await dial(address) for _ in range(5)]
            await asyncio.gather(*(exchange(comm, block(MIB)) for comm in comms))
            (link,) = current_ucx().links.values()
            assert (link.users, len(link.endpoints)) == (5, 1)
            for comm in comms:
                await exchange(comm, block(MIB))
                await comm.close()
            await asyncio.sleep(0.3)
            assert not current_ucx().links
            return psutil.Process(process.pid).num_fds()

        assert await descriptors_after_a_visit() == await descriptors_after_a_visit()


@pytest.mark.parametrize("stopped_first", [False, True])
async def test_a_peer_killed_in_mid_transfer_closes_the_connection(way, stopped_first):
    async with echo_process() as (process, address):
        comm = await dial(address)
        await exchange(comm, block(MIB))
        if stopped_first:
            process.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.1, os.kill, process.pid, signal.SIGKILL)
        with pytest.raises(CommClosedError):
            while True:
                await asyncio.wait_for(exchange(comm, np.zeros(64 * MIB, np.uint8)), 20)


async def test_a_peer_killed_while_the_same_array_is_on_its_way_to_another():
    array = block(8 * MIB)
    async with echo_process() as (doomed, first), echo_process() as (slow, second):
        lost, kept = await dial(first), await dial(second)
        for comm, process in ((lost, doomed), (kept, slow)):
            await exchange(comm, block(MIB))
            process.send_signal(signal.SIGSTOP)
            await comm.write(carrying(array))
        doomed.kill()
        with pytest.raises(CommClosedError):
            await lost.read()
        await asyncio.sleep(0.1)
        slow.send_signal(signal.SIGCONT)
        assert ((await kept.read())[0] == array).all()
        await kept.close()


@pytest.mark.parametrize(
    "way",
    ["shared memory", "network", *(pytest.param(way, marks=pytest.mark.slow) for way in ("local socket", "over TLS"))],
    indirect=True,
)
async def test_cancelling_at_any_point_spares_other_connections_and_frees_the_buffers(way):
    dice, data = random.Random(3), block(16 * MIB)
    async with echo_process() as (_, address):
        bystander = await dial(address)
        await exchange(bystander, data)
        sent = []
        for _ in range(60):
            comm, array = await dial(address), data.copy()
            sent.append(weakref.ref(array))
            task = asyncio.ensure_future(exchange(comm, array))
            del array
            await asyncio.sleep(dice.uniform(0, 0.012))
            task.cancel()
            await asyncio.wait([task])
            comm.abort()
            # Memory that was freed too soon would be handed out here, and overwritten.
            canary = np.zeros(16 * MIB, np.uint8)
            assert (await exchange(bystander, data) == data).all()
            assert not canary.any()
        assert not current_ucx().failed_paths
        del task, comm
        await asyncio.sleep(0.2)
        gc.collect()
        assert sum(reference() is not None for reference in sent) == 0
        await bystander.close()


def test_several_event_loops_in_one_process():
    async def visit(address, seed):
        comm = await dial(address)
        for _ in range(20):
            assert (await exchange(comm, block(MIB, seed)) == block(MIB, seed)).all()
        return comm.route().medium, await comm.close()

    async def host():
        async with listener(echo, deserialize=False) as server:
            visits = [asyncio.to_thread(asyncio.run, visit(server.contact_address, seed)) for seed in range(4)]
            return await asyncio.gather(*visits)

    for _ in range(2):
        assert asyncio.run(host()) == [("shared memory", None)] * 4


async def test_frames_that_the_sender_gave_up_are_never_delivered():
    async with pair() as (near, far):
        await near.write(carrying(block(MIB)))
        await far.read()
        array = block(8 * MIB)
        await near.write(carrying(array))
        await asyncio.sleep(0)  # it has been announced, and not fetched
        near.abort()
        array[:] = 0  # as the next owner of that memory might
        with pytest.raises(CommClosedError):
            await far.read()


async def test_a_buffer_is_used_again_only_once_it_is_free_and_is_not_kept_for_long():
    async with pair() as (near, far):

        async def send(seed):
            await near.write(carrying(block(MIB, seed)))
            return (await far.read())[0]

        kept, dropped = (await send(1))[10:20], await send(2)
        address, memory = dropped.ctypes.data, weakref.ref(dropped.base)
        del dropped
        assert (await send(3)).ctypes.data == address
        assert (kept == block(MIB, 1)[10:20]).all()
        assert memory() is not None
        await asyncio.sleep(1)
        assert memory() is None


@pytest.mark.parametrize(("size", "alignment"), [(MIB + 1, 4096), (4 * MIB, 2 * MIB), (5 * MIB + 3, 2 * MIB)])
async def test_a_large_frame_lands_on_a_page_in_memory_that_stays_its_own(size, alignment):
    async with pair() as (near, far):
        arrived = []
        for seed in range(3):
            await near.write(carrying(block(size, seed)))
            arrived.append((await far.read())[0])
        for seed, array in enumerate(arrived):
            assert array.ctypes.data % alignment == 0 and array.flags.writeable
            assert (array == block(size, seed)).all()
