"""The client of `scripts/bench exchange`: all_to_all WORKLOAD BYTES. It prints one line of JSON.

CPU and memory are those that the scheduler, the workers and this client report of themselves.
"""

import json
import sys
import time
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import psutil
from distributed import wait

import ibstack

TASKS = 10_000


def own_cpu():
    return time.process_time()


def own_memory_and_files():
    process = psutil.Process()
    return process.memory_full_info().pss, process.num_fds()


def cpu_seconds(client):
    return sum(client.run(own_cpu).values()) + client.run_on_scheduler(own_cpu) + own_cpu()


def rechunk(workers, shard):
    """Each worker has a row, and ends with a column."""
    width = shard // 8
    rows = da.ones((workers, workers * width), chunks=(1, -1)).persist()
    wait(rows)
    return lambda: check(rows.rechunk((workers, width), method="p2p").sum().compute(), rows.size)


def shuffle(workers, shard):
    rows = workers * shard // 32
    numbers = da.random.default_rng(0).integers(0, 10**6, (workers * rows, 4), chunks=(rows, 4))
    frame = dd.from_dask_array(numbers, list("abcd")).persist()
    wait(frame)
    shuffled = partial(frame.shuffle, "a", shuffle_method="p2p", force=True)
    return lambda: check(shuffled().map_partitions(np.size).compute().sum(), numbers.size)


def trivial_tasks(client):
    return lambda: check(sum(client.gather(client.map(abs, range(TASKS), pure=False))), sum(range(TASKS)))


def sharing(client, size, send):
    """Until each worker has run a task that reads all of the array. The last is kept, so that its memory counts."""
    array, kept = np.ones(size // 8), []
    client.amm.stop()  # It would drop a scatter's copies, which would then be fetched twice.

    def work():
        kept[:] = [send(array)]
        sums = [client.submit(np.sum, kept[0], workers=[worker], pure=False) for worker in client.nthreads()]
        check(set(client.gather(sums)), {array.size})

    return work


def check(result, right):
    if result != right:
        sys.exit(f"The result is {result}, and should be {right}.")


def main(workload, size):
    with ibstack.connect() as client:
        workers = len(client.nthreads())
        work = {
            "rechunk": lambda: rechunk(workers, size),
            "shuffle": lambda: shuffle(workers, size),
            "tasks": lambda: trivial_tasks(client),
            "broadcast": lambda: sharing(client, size, ibstack.broadcast),
            "scatter": lambda: sharing(client, size, partial(client.scatter, broadcast=True, hash=False)),
        }[workload]()
        memory_before = sum(memory for memory, _ in client.run(own_memory_and_files).values())
        cpu, wall = [], []
        for _ in range(1 if workload in ("tasks", "scatter", "broadcast") else 2):
            before, start = cpu_seconds(client), time.perf_counter()
            work()
            wall.append(time.perf_counter() - start)
            cpu.append(cpu_seconds(client) - before)
            time.sleep(1)  # until its results are released
        memory, files = zip(*client.run(own_memory_and_files).values(), strict=True)
        print(json.dumps({"cpu": cpu, "wall": wall, "memory": sum(memory) - memory_before, "files": max(files)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
