"""The scheduler's CPU to admit stand-in workers, on loopback. A stand-in registers as a worker does, and does no more."""

import argparse
import asyncio
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

from distributed import Scheduler
from distributed.comm import connect
from distributed.versions import get_versions

from benchmarks.places import show, show_targets
from ibstack.host.runs.certificate import write_certificate
from ibstack.runtime.dask_internals.security import RunSecurity
from ibstack.runtime.scheduler.server import RunScheduler, tune_garbage_collector
from ibstack.runtime.startup.environment import raise_limits

SIZES = (256, 2560, 10000)
SUBJECTS = {
    "ibstack, tls-ucx": (RunScheduler, "tls-ucx"),
    "ibstack, tcp": (RunScheduler, "tcp"),
    "stock, tcp": (Scheduler, "tcp"),
}
AT_ONCE, WORKERS_A_NODE = 64, 128


def serve(kind, protocol, key_file, line):
    async def until_told():
        security = RunSecurity(key_file, require_encryption=False)
        place = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0", "dashboard": False}
        scheduler = await kind(protocol=protocol, security=security, **place)
        if kind is RunScheduler:
            tune_garbage_collector()  # as its job does
        line.send(scheduler.address)
        start = time.process_time()
        await asyncio.to_thread(line.recv)
        line.send((time.process_time() - start, len(scheduler.workers)))
        await asyncio.Event().wait()

    logging.disable(logging.WARNING)
    asyncio.run(until_told())


async def admit(address, count, keys, line):
    versions, turn = get_versions(), asyncio.Semaphore(AT_ONCE)
    metrics = {
        "managed_bytes": 0,
        "spilled_bytes": {"memory": 0, "disk": 0},
        "memory": 0,
        "digests_total_since_heartbeat": {},
    }
    metrics["bandwidth"] = {"total": 1e8, "workers": {}, "types": {}}

    async def stand_in(number):
        node, index = divmod(number, WORKERS_A_NODE)
        async with turn:
            comm = await connect(address, timeout=600, **keys)
            await comm.write(
                {
                    "op": "register-worker",
                    "reply": False,
                    "address": f"{address.partition(':')[0]}://127.1.0.{node + 1}:{index + 1}",
                    "name": f"0.{node}-{index}",
                    "server_id": f"stand-in-{number}",
                    "stimulus_id": f"join-{number}",
                    "status": "running",
                    "nthreads": 1,
                    "memory_limit": 2**31,
                    "now": time.time(),
                    "versions": versions,
                    "metrics": metrics,
                    "pid": number,
                    "local_directory": "",
                    "nanny": None,
                    **{name: {} for name in ("resources", "services", "extra")},
                }
            )
            assert (await comm.read())["status"] == "OK"
        return comm

    comms = await asyncio.gather(*map(stand_in, range(count)))
    line.send("done")
    seconds, admitted = line.recv()
    assert admitted == count
    for comm in comms:
        comm.abort()
    return seconds


def measure(kind, protocol, count, key_file):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(kind, protocol, key_file, theirs))
    process.start()
    try:
        keys = RunSecurity(key_file, require_encryption=False).get_connection_args("worker")
        return asyncio.run(admit(ours.recv(), count, keys, ours))
    finally:
        process.kill()


def medians(kind, protocol, sizes, repeats, key_file):
    # In turn, so that a noisy moment falls on all alike.
    rounds = [[measure(kind, protocol, size, key_file) for size in sizes] for _ in range(repeats)]
    return dict(zip(sizes, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock-limit", type=int, default=2560, help="stock Dask takes minutes beyond this")
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of so many")
    options = parser.parse_args(arguments)
    raise_limits()
    with tempfile.TemporaryDirectory() as folder:
        write_certificate(key_file := Path(folder, "key.pem"))
        seconds = {}
        for name, (kind, protocol) in SUBJECTS.items():
            sizes = [n for n in SIZES if kind is RunScheduler or n <= options.stock_limit]
            seconds[name] = medians(kind, protocol, sizes, options.repeats, key_file)
    growth = {name: by_size[2560] / by_size[256] for name, by_size in seconds.items()}
    rows = [
        (name, *(f"{s[n]:.2f} s" if n in s else "-" for n in SIZES), f"{growth[name]:.1f}x")
        for name, s in seconds.items()
    ]
    show("Scheduler CPU to admit stand-in workers", [("", *SIZES, "2560 AGAINST 256"), *rows])
    show_targets((f"{name}: at most 12x", f"{growth[name]:.1f}x", growth[name] <= 12) for name in list(SUBJECTS)[:2])


if __name__ == "__main__":
    main(sys.argv[1:])
