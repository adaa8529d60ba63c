"""Runs on the lab's login node: launcher KIND WORKERS WORKERS_PER_NODE IMAGE.

Starts a cluster, prints how long it took to be ready, and keeps it until its input ends.
"""

import json
import sys
import time

from distributed import Client, get_worker

import ibstack


def import_libraries(_):
    import dask.array  # noqa: F401
    import numpy  # noqa: F401
    import pandas  # noqa: F401

    return get_worker().address


def with_jobqueue(start_method, workers, image):
    from dask_jobqueue import SLURMCluster

    tuning = [f"export DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD={start_method}"] * (start_method != "defaults")
    cluster = SLURMCluster(
        cores=workers,
        processes=workers,
        memory=f"{workers}GB",
        interface="ib0",
        python=f"apptainer exec {image} python",
        death_timeout=900,
        job_script_prologue=["ulimit -Sn hard", *tuning],
    )
    cluster.scale(jobs=1)
    client = Client(cluster)
    client.wait_for_workers(workers)
    return cluster, client


def main(kind, workers, per_node, image):
    if kind != "ibstack":
        import dask_jobqueue  # noqa: F401
    start = time.perf_counter()
    if kind == "ibstack":
        # Alone, the workers' node shows what they cost. In a full lab the scheduler has to share one.
        cluster = ibstack.Cluster(workers=workers, workers_per_node=per_node, exclusive=workers == per_node)
        client = cluster.connect()
    else:
        cluster, client = with_jobqueue(kind, int(workers), image)
    joined = time.perf_counter() - start
    with cluster, client:
        tasks = [client.submit(import_libraries, address, workers=[address]) for address in client.nthreads()]
        served = len(set(client.gather(tasks)))
        print(json.dumps({"joined": joined, "ready": time.perf_counter() - start, "workers": served}), flush=True)
        del tasks
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
