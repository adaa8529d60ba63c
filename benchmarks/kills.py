"""Kills workers at random points of a computation that moves its data through shared memory on tls-ucx://."""

import argparse
import asyncio
import logging
import multiprocessing
import os
import random
import sys
from dataclasses import dataclass

import dask.array as da
import dask.config
import numpy as np
from distributed import Client, Scheduler, Security, Worker
from distributed.protocol import to_serialize

WORKERS, SIDE, STUCK_SECONDS = 4, 2048, 60


@dataclass
class Outcome:
    kills: int = 0
    stuck: int = 0
    computations: int = 0
    wrong: int = 0


def work(address, security):
    async def serve():
        async with Worker(
            address, nthreads=1, host="127.0.0.1", security=security, dashboard_address="127.0.0.1:0"
        ) as w:
            await w.finished()

    logging.disable(logging.ERROR)
    asyncio.run(serve())


async def reaches_every_peer(peers, dask_worker):
    """A large frame there and back, on the connections that this worker already has."""
    probe = np.arange(2**16)
    for peer in peers:
        try:
            answer = await dask_worker.rpc(peer).echo(data=[to_serialize(probe)])
        except OSError:
            return False
        if not answer:
            return False
    return True


async def survive_kills(kills, seed):
    dice, outcome, security = random.Random(seed), Outcome(), Security.temporary()
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(["distributed", "dask.array", "pandas"])
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "security": security}
    processes = []

    def start_worker():
        processes.append(starter.Process(target=work, args=(scheduler.address, security), daemon=True))
        processes[-1].start()

    async def compute_until_the_last_kill():
        while outcome.kills < kills:
            first = outcome.computations
            array = da.arange(first, first + SIDE**2, chunks=SIDE**2 // 4).reshape(SIDE, SIDE).rechunk(SIDE // 4)
            result = await asyncio.wait_for(client.compute(array - array.T), 10 * STUCK_SECONDS)
            plain = np.arange(SIDE**2).reshape(SIDE, SIDE)
            outcome.wrong += not np.array_equal(result, plain - plain.T)
            outcome.computations += 1

    async def kill_one():
        await client.wait_for_workers(WORKERS, timeout=STUCK_SECONDS)
        await asyncio.sleep(dice.uniform(0, 0.4))
        victim = processes.pop(dice.randrange(WORKERS))
        victim.kill()
        while len(scheduler.workers) == WORKERS:
            await asyncio.sleep(0.01)
        victim.join()
        start_worker()
        await client.wait_for_workers(WORKERS, timeout=STUCK_SECONDS)
        try:
            reached = await asyncio.wait_for(client.run(reaches_every_peer, list(scheduler.workers)), STUCK_SECONDS)
        except TimeoutError:
            reached = {"all": False}
        outcome.stuck += not all(reached.values())
        outcome.kills += 1

    logging.disable(logging.ERROR)
    try:
        with dask.config.set({"distributed.scheduler.allowed-failures": kills, "array.rechunk.method": "tasks"}):
            async with (
                Scheduler(protocol="tls-ucx", **place) as scheduler,
                Client(scheduler.address, security=security, asynchronous=True, direct_to_workers=True) as client,
            ):
                for _ in range(WORKERS):
                    start_worker()
                computing = asyncio.ensure_future(compute_until_the_last_kill())
                while outcome.kills < kills and not computing.done():
                    await kill_one()
                await computing
    finally:
        logging.disable(logging.NOTSET)
        for process in processes:
            process.kill()
    return outcome


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    os.environ["UCX_TLS"] = "sm"
    outcome = asyncio.run(survive_kills(options.kills, options.seed))
    print(
        f"{outcome.kills} kills left {outcome.stuck} survivors stuck; {outcome.wrong} of {outcome.computations} results were wrong."
    )
    return bool(outcome.stuck or outcome.wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
