"""The client of `scripts/bench exchange`: all_to_all TIMES TOUCHED WORKLOAD:PARTS:SIZE... It prints one line of JSON.

CPU is that of each node's agent and all that it has started, of the scheduler, and of this client.
"""

import json
import mmap
import os
import sys
import threading
import time
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import wait

import ibstack


def node_processes():
    """From a worker, whose parent is the agent's fork server."""
    agent = psutil.Process().parent().parent()
    return [agent, *agent.children(recursive=True)]


def start_sampling(dask_worker):
    """Memory is what the node's processes have of their own, and the files in its scratch folder if that is a tmpfs."""
    scratch = dask_worker.local_directory
    mounts = [mount for mount in psutil.disk_partitions(all=True) if scratch.startswith(mount.mountpoint)]
    is_in_memory = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"
    processes, samples, finished, own_cpu = node_processes(), [], threading.Event(), []

    def cpu():
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    def sample():
        files = [os.open(f"/proc/{process.pid}/statm", os.O_RDONLY) for process in processes]
        while not samples or not finished.wait(0.05):
            rows = [os.pread(file, 128, 0).split() for file in files]
            own = sum(int(row[1]) - int(row[2]) for row in rows) * mmap.PAGESIZE
            samples.append(own + (psutil.disk_usage(scratch).used if is_in_memory else 0))
        for file in files:
            os.close(file)
        own_cpu.append(time.thread_time())

    def stop():
        finished.set()
        thread.join()
        return cpu() - before - own_cpu[0], max(samples) - samples[0]

    before, thread, dask_worker.stop_sampling = cpu(), threading.Thread(target=sample), stop
    thread.start()


def touch_memory(size):
    """A hypervisor may take back a machine's free huge pages within seconds, and the next touch then costs 25 times as much.

    That falls on some measurements and not on others, and a cluster's nodes do not have it.
    """
    np.ones(size, "u1")


def measure(client, work, is_right, touched):
    """CPU seconds, wall seconds, and the sum of the nodes' peaks in memory beyond what they held at the start."""
    names = client.run(lambda dask_worker: dask_worker.name)
    watchers = list({name.rpartition("-")[0]: address for address, name in names.items()}.values())
    touch_memory(touched)
    client.run(start_sampling, workers=watchers)
    before, start = client.run_on_scheduler(time.process_time) + time.process_time(), time.perf_counter()
    result = work()
    wall = time.perf_counter() - start
    time.sleep(0.3)  # Removing the files is part of the cost.
    cpu = client.run_on_scheduler(time.process_time) + time.process_time() - before
    nodes = client.run(lambda dask_worker: dask_worker.stop_sampling(), workers=watchers).values()
    if not is_right(result):
        sys.exit("The result is wrong.")
    del result
    time.sleep(0.5)  # until Dask has forgotten it
    return cpu + sum(seconds for seconds, _ in nodes), wall, sum(peak for _, peak in nodes)


def persisted(collection):
    wait(collection := collection.persist())
    return collection


def rechunk(client, parts, shard, *, in_memory=True):
    """Each input is a row of its own number, and each output has a shard of every row."""
    width, numbers = shard // 8, np.arange(parts, dtype="f8")
    column = da.from_array(numbers[:, None], (1, 1))
    rows = column.map_blocks(np.repeat, parts * width, axis=1, chunks=(1, parts * width), dtype="f8")
    rows = persisted(rows) if in_memory else rows

    def last_columns(columns):
        return columns.map_blocks(np.take, [-1], axis=1, chunks=(parts, 1), dtype="f8")

    def work():
        # Dask would first merge the inputs, up to the block size limit, and so make fewer shards.
        columns = rows.rechunk((parts, width), method="p2p", block_size_limit=parts * shard)
        return persisted(columns if in_memory else last_columns(columns))

    return work, lambda result: np.array_equal(last_columns(result).compute().T, [numbers] * parts)


def spill(client, chunks_per_worker, chunk):
    """Neither its inputs nor its outputs are kept."""
    parts = chunks_per_worker * len(client.nthreads())
    return rechunk(client, parts, chunk // parts, in_memory=False)


def table_part(number, parts, rows):
    """The keys of all parts are a permutation, so each row of a merge has one partner."""
    dice = np.random.default_rng(number)
    keys = dice.permutation(rows) * parts + number
    return pd.DataFrame({"key": keys, **{name: dice.random(rows) for name in "abc"}})


def table(parts, rows):
    return persisted(dd.from_map(table_part, range(parts), parts=parts, rows=rows))


def has_every_key(frame, count):
    return (len(frame), frame.key.sum().compute()) == (count, count * (count - 1) // 2)


def shuffle(client, parts, rows):
    frame = table(parts, rows)
    return lambda: persisted(frame.shuffle("key", shuffle_method="p2p")), partial(has_every_key, count=parts * rows)


def merge(client, parts, rows):
    left = table(parts, rows)
    right = persisted(left[["key", "a"]].rename(columns={"a": "d"}))
    return lambda: persisted(left.merge(right, on="key", shuffle_method="p2p")), partial(
        has_every_key, count=parts * rows
    )


def sharing(client, _, size, send):
    """Until each worker has run a task that reads all of the array."""
    array = np.ones(size // 8)
    client.amm.stop()  # It would drop a scatter's copies, which would then be fetched twice.

    def work():
        future = send(client, array)
        return client.gather([client.submit(np.sum, future, workers=[w], pure=False) for w in client.nthreads()])

    return work, lambda sums: set(sums) == {array.size}


# Each returns the work that is measured, and a check of its result.
WORKLOADS = {
    "rechunk": rechunk,
    "spill": spill,
    "shuffle": shuffle,
    "merge": merge,
    "broadcast": partial(sharing, send=lambda client, array: ibstack.broadcast(array, client)),
    "scatter": partial(sharing, send=lambda client, array: client.scatter(array, broadcast=True, hash=False)),
}


def main(times, touched, cases):
    results = {}
    with ibstack.connect() as client:
        for case in cases:
            workload, parts, size = case.split(":")
            work = WORKLOADS[workload](client, int(parts), int(size))
            results[case] = [measure(client, *work, touched) for _ in range(times)]
            del work
        started = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.shuffles_started)
    print(json.dumps({"results": results, "shuffles": started}))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
