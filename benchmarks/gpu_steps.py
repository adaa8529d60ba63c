"""One protocol of scripts/gpu-check: a scheduler and a client here, and two GPU workers as a node's agent starts them."""

import asyncio
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.sections import GpuSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Group
from ibstack.core.units import GIB, MIB, format_size
from ibstack.host.runs.certificate import write_certificate
from ibstack.runtime.agent.gpu_supervisor import GpuSupervisor
from ibstack.runtime.gpu import devices, process
from ibstack.runtime.startup.dask_settings import configure_job
from ibstack.runtime.startup.network import Network

HAS_KERNELS = "--no-kernels" not in sys.argv
BLOCK = 64 * MIB if HAS_KERNELS else 2 * MIB
BLOCKS_ON_THE_GPU = 4


def sample(seed, size=BLOCK):
    return np.random.default_rng(seed).random(size // 8)


def on_gpu(seed):
    import cupy

    return cupy.asarray(sample(seed))


def is_sample(array, seed):
    return type(array).__module__ == "cupy" and bool((array.get() == sample(seed)).all())


def arithmetic(block):
    import cupy

    return block * 2 + 1 if HAS_KERNELS else cupy.asarray(block.get() * 2 + 1)


async def compute(client, workers):
    import cupy
    import dask.array

    values = sample(0, 8 * MIB).reshape(1024, -1)
    # Dask would run kernels on an empty array, to learn the type of a result.
    meta = {"meta": cupy.empty((0, 0)) if HAS_KERNELS else np.empty((0, 0))}
    array = dask.array.from_array(values, chunks=256).map_blocks(cupy.asarray, **meta).map_blocks(arithmetic, **meta)
    result, expected = (
        (array @ array.T, (values * 2 + 1) @ (values * 2 + 1).T) if HAS_KERNELS else (array, values * 2 + 1)
    )
    np.testing.assert_allclose(await client.compute(result.map_blocks(cupy.asnumpy, meta=np.empty((0, 0)))), expected)
    if not HAS_KERNELS:
        return "without kernels, and so with no shuffle"
    shuffled = array.rechunk((1024, 64), method="p2p").map_blocks(cupy.asnumpy, meta=np.empty((0, 0)))
    np.testing.assert_allclose(await client.compute(shuffled), values * 2 + 1)
    return "a matrix product and a P2P rechunk"


async def timed_echo(address, dask_worker):
    from ibstack.runtime.diagnostics.transfers import round_trips
    from ibstack.runtime.gpu.worker import why_host_memory

    return await round_trips(dask_worker.rpc, address, on_gpu(1), []), why_host_memory(address)


async def move(client, workers):
    first, second = workers
    array = client.submit(on_gpu, 1, workers=[first])
    assert await client.submit(is_sample, array, 1, workers=[second])
    trips, why = (await client.run(timed_echo, second, workers=[first]))[first]
    assert trips.intact
    assert not why or "ucx" not in first, why
    lanes = ", ".join(dict.fromkeys(lane.transport for lane in trips.transports))
    speed = f"{format_size(trips.bytes_per_second)}/s from {'host' if why else 'GPU'} memory"
    return f"{speed}: {lanes}" if lanes else speed


async def gather(client, workers):
    assert is_sample(await client.submit(on_gpu, 2), 2)
    for direct in (False, True):
        array = await client.scatter(on_gpu(3), direct=direct, hash=False)
        assert is_sample(await client.gather(array, direct=direct), 3)
    return "to and from the client, by the scheduler and directly"


async def spill(client, workers):
    from distributed import wait

    seeds, first = range(10, 10 + 2 * BLOCKS_ON_THE_GPU), workers[0]
    await wait(arrays := client.map(on_gpu, seeds, workers=[first]))
    spilled = (await client.run(lambda dask_worker: len(dask_worker.data.host_buffer), workers=[first]))[first]
    assert spilled >= BLOCKS_ON_THE_GPU, spilled
    assert all(await client.gather(client.map(is_sample, arrays, seeds, workers=[workers[1]])))
    return f"{spilled} of {len(arrays)} arrays went to the host"


async def restart(client, workers):
    array = client.submit(on_gpu, 4, workers=[workers[1]])
    await client.restart_workers(workers[:1], timeout=120)
    await client.wait_for_workers(2, timeout=120)
    (new,) = set(await client.nthreads()) - set(workers)
    assert await client.submit(is_sample, array, 4, workers=[new])
    return "the new worker fetched from the old"


async def retire(client, workers):
    array = await client.scatter(on_gpu(5), workers=workers[:1])
    assert await client.retire_workers(workers[:1])
    assert await client.submit(is_sample, array, 5)
    return "its data moved first"


async def check(run, network, gpus):
    from distributed import Client

    from ibstack.runtime.dask_internals.security import RunSecurity
    from ibstack.runtime.scheduler.__main__ import start_scheduler

    record, passed = run.record, True
    scheduler = await start_scheduler(run, network, run.path)
    security = RunSecurity(run.key_file, require_encryption=record.spec.protocol.startswith("tls"))
    with ExitStack() as stack:
        nodes = []
        for number in range(2):
            (scratch := run.path / f"node-{number}").mkdir()
            place = f"0.{number}", [gpus[number % len(gpus)]], network, scheduler.address, scratch
            nodes.append(stack.enter_context(closing(GpuSupervisor(record, record.groups[0], *place))))
            nodes[-1].start()
        client = await Client(scheduler.address, security=security, asynchronous=True)
        joined = asyncio.ensure_future(client.wait_for_workers(2, timeout=120))
        (first, *_), _ = await asyncio.wait([joined, *(node.finished for node in nodes)], return_when="FIRST_COMPLETED")
        first.result()
        for step in (compute, move, gather, spill, restart, retire):
            start = time.monotonic()
            try:
                verdict = "ok      " + await asyncio.wait_for(step(client, sorted(await client.nthreads())), 150)
            except Exception as error:
                traceback.print_exc(-3, sys.stdout)
                verdict, passed = f"FAILED  {error!r}"[:200], False
            print(
                f"{record.spec.protocol:8} {step.__name__:8} {verdict} ({time.monotonic() - start:.0f} s)", flush=True
            )
        if passed:  # Known before the closing, in which ucxx has been seen to crash.
            Path(f"{record.spec.protocol}.passed").touch()
        await client.close()
        for node in nodes:
            node.wind_down()
        await scheduler.close()
        await asyncio.wait([node.finished for node in nodes], timeout=10)
    return passed


def main(protocol, folder):
    gpu = GpuSettings(rmm_pool_size=GIB, device_memory_limit=BLOCKS_ON_THE_GPU * BLOCK)
    # The verbs libraries are not among the packages.
    spec = Spec(workers=2, gpus_per_node=1, protocol=protocol, interface="lo", rdma="off", dashboard="off", gpu=gpu)
    run, group = RunDirectory(folder), Group("gpu", 2, 1, 2, 8 * GIB, 1, 1, (), "gpu")
    write_record(run.record_file, RunRecord("check", "", "", time.time(), "", str(folder), (group,), 0, {}, spec=spec))
    write_certificate(run.key_file)
    os.environ["IBSTACK_RUN"] = str(folder)
    gpus = devices.visible_gpus()[:2]
    print(
        f"\n{protocol}: two workers on {' and '.join(gpu.model for gpu in gpus)}, {devices.find_driver()}", flush=True
    )
    network = Network.resolve(spec, "workers")
    network.apply(gpu=True)
    configure_job(run)
    process.initialize(spec, gpu=True)
    return asyncio.run(check(run, network, gpus))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as name:
        status = 0 if main(sys.argv[-1], Path(name).resolve()) else 1
    os._exit(status)
