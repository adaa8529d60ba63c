"""Kills and restarts workers, forks them and aborts their transfers, at random points of a computation on tls-ucx://.

Its data moves through shared memory, and every array is checked against its checksum where it arrives. Every other
computation is a rechunk and a dataframe shuffle, between two pretended nodes.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import dask.array as da
import dask.config
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, Security, Worker, get_worker
from distributed.comm import connect
from distributed.protocol import to_serialize

from ibstack.runtime.dask_internals.shuffle_run import join_store
from ibstack.runtime.exchange.store import Store
from ibstack.runtime.scheduler.server import RunScheduler

WORKERS, PARTS, PART_BYTES, STUCK_SECONDS = 4, 4, 2**21, 60
FAULTS = ("kill", "restart", "abort")


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    shuffles: Counter = field(default_factory=Counter)
    """With those that were started again."""
    stuck: int = 0
    computations: int = 0
    wrong: int = 0
    arrays: int = 0
    corrupt: int = 0


def work(address, security, verdicts, store):
    """`verdicts` counts the arrays that were intact, and the others, in memory that outlives a kill."""

    def check(array, checksum):
        verdicts[zlib.crc32(array) != checksum] += 1

    async def serve():
        place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        worker = Worker(address, nthreads=1, security=security, **place)
        store.mkdir(exist_ok=True)
        join_store(worker, Store(store.name, store))
        async with worker:
            worker.handlers["check"] = check
            await worker.finished()

    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    asyncio.run(serve())


def signed_part(seed):
    array = np.random.default_rng(seed).integers(0, 256, PART_BYTES, dtype=np.uint8)
    return array, zlib.crc32(array)


def checked_sum(*parts):
    for part in parts:
        get_worker().handlers["check"](*part)
    total = sum(array for array, _ in parts)
    return total, zlib.crc32(total)


def numbers_of(seed):
    return np.random.default_rng(seed).integers(0, 1000, (1, PART_BYTES // 8))


def table_of(seed):
    return pd.DataFrame(numbers_of(seed).reshape(-1, 2), columns=["key", "value"])


async def shuffles_rightly(client, number):
    seeds = [[number, part] for part in range(2 * PARTS)]
    rows = da.concatenate(
        [da.from_delayed(dask.delayed(numbers_of)(seed), (1, PART_BYTES // 8), "i8") for seed in seeds]
    )
    columns = rows.rechunk((-1, PART_BYTES // 8 // len(seeds)), method="p2p", block_size_limit=1)
    table = dd.from_map(table_of, seeds, meta=table_of(0)[:0]).shuffle("key", shuffle_method="p2p")
    array, frame = await client.gather([client.compute(columns), client.compute(table)])
    right = pd.concat(map(table_of, seeds)).sort_values("key", kind="stable")
    is_right = frame.sort_values("key", kind="stable").equals(right)
    return is_right and np.array_equal(array, np.concatenate(list(map(numbers_of, seeds))))


def fork_an_idle_child():
    """As a task that uses multiprocessing would. It has all of the worker's descriptors."""
    if not (child := os.fork()):
        if not os.fork():
            time.sleep(2)
        os._exit(0)
    os.waitpid(child, 0)


async def abort_in_mid_transfer(peer, pause, dask_worker):
    array, checksum = signed_part(0)
    comm = await connect(peer, **dask_worker.connection_args)
    message = {"op": "check", "array": to_serialize(array), "checksum": checksum}
    await comm.write(message)
    await comm.read()
    fork_an_idle_child()
    await comm.write(message)
    await asyncio.sleep(pause)
    comm.abort()
    array[:] = 0  # as the next owner of that memory might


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


async def survive_faults(count, seed):
    dice, outcome, security = random.Random(seed), Outcome(), Security.temporary()
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(["distributed", "dask.array", "dask.dataframe"])
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "security": security}
    processes, tallies, stores = {}, [], tempfile.TemporaryDirectory()

    def start_worker():
        tallies.append(starter.RawArray("q", 2))
        store = Path(stores.name, "ab"[len(tallies) % 2])
        process = starter.Process(target=work, args=(scheduler.address, security, tallies[-1], store), daemon=True)
        process.start()
        processes[process.pid] = process

    async def compute_until_the_last_fault():
        while outcome.faults.total() < count:
            seeds = [[(outcome.computations, i, j) for j in range(PARTS)] for i in range(PARTS)]
            rows = [client.map(signed_part, row) for row in seeds]
            sums = [client.submit(checked_sum, *column) for column in zip(*rows, strict=True)]
            results = await asyncio.wait_for(client.gather(sums), 10 * STUCK_SECONDS)
            plain = [sum(signed_part(seed)[0] for seed in column) for column in zip(*seeds, strict=True)]
            pairs = zip(results, plain, strict=True)
            outcome.wrong += any(
                {zlib.crc32(array), checksum} != {zlib.crc32(right)} for (array, checksum), right in pairs
            )
            outcome.wrong += not await asyncio.wait_for(
                shuffles_rightly(client, outcome.computations), 10 * STUCK_SECONDS
            )
            outcome.computations += 2

    async def cause(fault):
        address, peer = dice.sample(sorted(scheduler.workers), 2)
        victim = (await client.run(os.getpid, workers=[address]))[address]
        if dice.random() < 0.5:
            await client.run(fork_an_idle_child, workers=[address])
        await asyncio.sleep(dice.uniform(0, 0.4))
        if fault == "abort":
            await client.run(abort_in_mid_transfer, peer, dice.choice([0, 0.0002, 0.002]), workers=[address])
            return
        if fault == "kill":
            processes[victim].kill()
        else:
            await scheduler.restart_workers([address], wait_for_workers=False, stimulus_id="bench")
        while address in scheduler.workers or processes[victim].is_alive():
            await asyncio.sleep(0.01)
        del processes[victim]
        start_worker()

    async def cause_and_check(fault):
        await client.wait_for_workers(WORKERS, timeout=STUCK_SECONDS)
        reached = {"all": False}
        with suppress(TimeoutError):
            await asyncio.wait_for(cause(fault), STUCK_SECONDS)
            await client.wait_for_workers(WORKERS, timeout=STUCK_SECONDS)
            reached = await asyncio.wait_for(client.run(reaches_every_peer, list(scheduler.workers)), STUCK_SECONDS)
        outcome.stuck += not all(reached.values())
        outcome.faults[fault] += 1

    logging.disable(logging.ERROR)
    try:
        with dask.config.set({"distributed.scheduler.allowed-failures": count}):
            async with (
                RunScheduler(protocol="tls-ucx", **place) as scheduler,
                Client(scheduler.address, security=security, asynchronous=True, direct_to_workers=True) as client,
            ):
                for _ in range(WORKERS):
                    start_worker()
                computing = asyncio.ensure_future(compute_until_the_last_fault())
                while outcome.faults.total() < count and not computing.done():
                    await cause_and_check(FAULTS[outcome.faults.total() % len(FAULTS)])
                await computing
                outcome.shuffles = scheduler.shuffles_started
    finally:
        logging.disable(logging.NOTSET)
        for process in processes.values():
            process.kill()
            process.join()
        stores.cleanup()
    outcome.arrays, outcome.corrupt = sum(map(sum, tallies)), sum(tally[1] for tally in tallies)
    return outcome


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="faults in all, of the three kinds in turn")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    os.environ["UCX_TLS"] = "sm"
    outcome = asyncio.run(survive_faults(options.kills, options.seed))
    print(f"{', '.join(f'{n} {fault}s' for fault, n in outcome.faults.items())} left {outcome.stuck} survivors stuck.")
    print(
        f"{outcome.corrupt} of {outcome.arrays} arrays were corrupt, and {outcome.wrong} of {outcome.computations} results wrong."
    )
    print(f"The {outcome.computations} shuffles among them took {outcome.shuffles['node']} starts.")
    return bool(outcome.stuck or outcome.wrong or outcome.corrupt)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
