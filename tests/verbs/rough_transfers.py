"""Runs in the guest: one UCX worker lives through cancelled transfers, closed endpoints and killed peers."""

import asyncio
import os
import random
import time

from distributed.comm import CommClosedError

from ibstack.comm import libucp
from ibstack.comm.endpoints import current_ucx
from tests.comm.peers import MIB, block, dial, echo_process, exchange


async def main():
    dice, data = random.Random(0), block(MIB)

    async def intact(comm):
        assert (await asyncio.wait_for(exchange(comm, data), 60) == data).all()

    async with echo_process() as (_, steady), echo_process() as (victim, doomed):
        bystander = await dial(steady)
        await intact(bystander)
        print(*{transport for transport, _ in bystander.route().lanes})
        # At first the endpoint is shared with the bystander. To the other peer, it closes each time.
        for address in [steady] * 6 + [doomed] * 12:
            comm = await dial(address)
            task = asyncio.ensure_future(exchange(comm, data))
            await asyncio.sleep(dice.choice([0, dice.uniform(0, 0.05), dice.uniform(0, 0.3)]))
            task.cancel()
            await asyncio.wait([task])
            comm.abort()
            await intact(bystander)
        comm = await dial(doomed)
        await intact(comm)
        asyncio.get_running_loop().call_later(0.2, victim.kill)
        try:
            while True:
                await intact(comm)
        except CommClosedError:
            await intact(bystander)
        assert not current_ucx().failed_paths, current_ucx().failed_paths
        await bystander.close()
        await asyncio.sleep(0.5)
        assert current_ucx().links == {}
        print("survived")


if __name__ == "__main__":
    os.environ["UCX_TLS"] = "ib"
    # A completion that falls just before the arming raises no event. This widens that moment.
    ucp = libucp.functions()
    arm = ucp.ucp_worker_arm
    ucp.ucp_worker_arm = lambda worker: time.sleep(0.003) or arm(worker)
    asyncio.run(main())
