"""An aborted connection delivers nothing wrong, and harms no other."""

import asyncio
import ctypes
import os
import random
import signal
from contextlib import contextmanager, suppress

import pytest
from distributed.comm import CommClosedError

from tests.comm.peers import MIB, block, carrying, dial, echo_process, exchange, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@contextmanager
def forked_child(fork):
    """It only waits, with all that it has inherited."""
    if not (pid := fork()):
        while True:
            signal.pause()
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@pytest.mark.parametrize("fork", [os.fork, ctypes.PyDLL(None).fork], ids=["by Python", "by a C library"])
@pytest.mark.parametrize("way", ["shared memory", "network"], indirect=True)
async def test_an_abort_is_seen_though_a_child_holds_the_socket(fork, way):
    async with pair() as (near, far):
        await near.write(carrying(block(MIB)))
        await far.read()
        with forked_child(fork):
            array = block(8 * MIB)
            await near.write(carrying(array))
            await asyncio.sleep(0)  # it has been announced, and not fetched
            near.abort()
            array[:] = 0  # as the next owner of that memory might
            with pytest.raises(CommClosedError):
                await asyncio.wait_for(far.read(), 20)


async def test_a_child_keeps_no_socket_and_cannot_close_its_parents(way):
    async with pair() as (near, far):
        descriptor = (near._wire if near.route().lanes else near.stream).socket.fileno()
        if not (pid := os.fork()):
            kept = os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")
            with suppress(BaseException):
                near.abort() if near.route().lanes else near.stream.close_fd()
            os._exit(kept)
        assert os.waitpid(pid, 0)[1] == 0
        await near.write(carrying(block(MIB)))
        assert ((await far.read())[0] == block(MIB)).all()


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_ending_a_connection_at_any_point_of_anothers_first_transfer(way, how):
    dice, data = random.Random(5), block(MIB)
    async with echo_process() as (_, address):
        for turn in range(60 if way == "shared memory" else 20):
            doomed, kept = await dial(address), await dial(address)
            await exchange(doomed, data)
            if turn % 2:
                await doomed.write(carrying(data))
            if turn % 3 == 0:
                await exchange(kept, data)
            going_on = asyncio.ensure_future(exchange(kept, data))
            for _ in range(dice.randrange(8)):
                await asyncio.sleep(dice.choice([0, 0, 0.001]))
            doomed.abort() if how == "abort" else await doomed.close()
            assert (await asyncio.wait_for(going_on, 20) == data).all()
            assert (await asyncio.wait_for(exchange(kept, data), 20) == data).all()
            await kept.close()
