"""One end of `scripts/bench transport`, inside the image: pingpong FOLDER PROTOCOL...

With two Slurm tasks the first echoes and the second measures. A single task starts its own echoing process.
"""

import asyncio
import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import suppress
from pathlib import Path

import numpy as np
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize

from ibstack.core.files import read_json, write_json
from ibstack.core.settings.spec import Spec
from ibstack.host.runs.certificate import write_certificate
from ibstack.runtime.dask_internals.security import RunSecurity
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.network import Network

SIZES = [2**10, 2**14, 2**17, 2**18, 2**20, 2**23, 2**26]
ROUNDS, SECONDS_A_ROUND, LEAST_TRIPS, IDLE_SECONDS = 25, 0.04, 3, 5
# While the others have their turns, a protocol's buffers expire and leave the caches.
WARMING_TRIPS = 2


async def serve(folder, ip, protocols):
    finished = asyncio.Event()

    async def echo(comm):
        with suppress(CommClosedError):
            while (message := await comm.read()) != "end":
                await comm.write(time.process_time() if message == "cpu" else {"data": to_serialize(message["data"])})
        finished.set()

    write_certificate(folder / "key.pem")
    keys = RunSecurity(folder / "key.pem", require_encryption=False).get_listen_args("worker")
    listeners = [await listen(f"{protocol}://{ip}:0", echo, **keys) for protocol in protocols]
    write_json(folder / "addresses.json", {p: end.contact_address for p, end in zip(protocols, listeners, strict=True)})
    await finished.wait()


async def there_and_back(comm, array):
    await comm.write({"data": to_serialize(array)})
    return (await comm.read())["data"]


async def round_trips(comm, array):
    for _ in range(WARMING_TRIPS):
        back = await there_and_back(comm, array)
    seconds, end = [], time.perf_counter() + SECONDS_A_ROUND
    while len(seconds) < LEAST_TRIPS or time.perf_counter() < end:
        start = time.perf_counter()
        back = await there_and_back(comm, array)
        seconds.append(time.perf_counter() - start)
    assert (back == array).all()
    return seconds


async def idle_share(comm):
    await comm.write("cpu")
    before = await comm.read()
    await asyncio.sleep(IDLE_SECONDS)
    await comm.write("cpu")
    return (await comm.read() - before) / IDLE_SECONDS


def kernel_copy_rate():
    """Bytes a second of the call that tls-ucx makes within a node, with nothing around it."""
    source, target = np.ones(SIZES[-1], np.uint8), np.ones(SIZES[-1], np.uint8)
    local, remote = ((ctypes.c_size_t * 2)(array.ctypes.data, array.nbytes) for array in (target, source))
    copy, one, flags = ctypes.CDLL(None).process_vm_readv, ctypes.c_ulong(1), ctypes.c_ulong(0)
    if copy(os.getpid(), local, one, remote, one, flags) != source.nbytes:
        return None
    seconds = timeit.repeat(lambda: copy(os.getpid(), local, one, remote, one, flags), number=1, repeat=ROUNDS)
    return source.nbytes / statistics.median(seconds)


async def measure(folder):
    while not (addresses := read_json(folder / "addresses.json")):
        await asyncio.sleep(0.1)
    keys = RunSecurity(folder / "key.pem", require_encryption=False).get_connection_args("worker")
    comms = {protocol: await connect(address, **keys) for protocol, address in addresses.items()}
    results = {protocol: {} for protocol in comms}
    for size in SIZES:
        array = np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)
        samples = {protocol: [] for protocol in comms}
        # In turn, so that a noisy moment falls on all alike.
        for _ in range(ROUNDS):
            for protocol, comm in comms.items():
                samples[protocol] += await round_trips(comm, array)
        for protocol, seconds in samples.items():
            results[protocol][size] = statistics.median(seconds)
    # One process serves them all, so this is an upper bound for each.
    shared = {"idle": await idle_share(comm), "kernel copy": kernel_copy_rate()}
    print(json.dumps({protocol: {"seconds": found} | shared for protocol, found in results.items()}), flush=True)
    await comm.write("end")
    await comm.close()


def main(folder, *protocols):
    raise_limits()
    network = Network.resolve(Spec(protocol=protocols[-1]), "workers")
    network.apply()
    if os.environ.get("PINGPONG_ECHOES") or (os.environ["SLURM_NTASKS"], os.environ["SLURM_PROCID"]) == ("2", "0"):
        asyncio.run(serve(Path(folder), network.interface.ip, protocols))
    elif os.environ["SLURM_NTASKS"] == "2":
        asyncio.run(measure(Path(folder)))
    else:
        with subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"PINGPONG_ECHOES": "1"}) as partner:
            try:
                asyncio.run(measure(Path(folder)))
            finally:
                partner.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
