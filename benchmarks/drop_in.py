"""Runs on the lab's login node: drop_in.py PACKAGE WORKERS. One dask-jobqueue script, with the class of either package.

It prints how long the cluster took to be ready, and keeps it until its input ends.
"""

import json
import sys
import time
from importlib import import_module

from distributed import Client, get_worker


def import_libraries(_):
    import dask.array  # noqa: F401
    import numpy  # noqa: F401
    import pandas  # noqa: F401

    return get_worker().address


def main(package, workers):
    start = time.perf_counter()
    cluster = import_module(package).SLURMCluster(
        cores=workers, processes=workers, memory=f"{workers}GB", interface="ib0", death_timeout=900
    )
    cluster.scale(jobs=1)
    with cluster, Client(cluster) as client:
        client.wait_for_workers(workers)
        joined = time.perf_counter() - start
        tasks = [client.submit(import_libraries, address, workers=[address]) for address in client.nthreads()]
        served = len(set(client.gather(tasks)))
        print(json.dumps({"joined": joined, "ready": time.perf_counter() - start, "workers": served}), flush=True)
        del tasks
        sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
