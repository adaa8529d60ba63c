"""The client of `scripts/bench transport`: a transpose and a shuffle, each the best of three."""

import json
import time

import dask.array as da
import dask.dataframe as dd
from distributed import wait

import ibstack


def best_of_three(compute):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        compute()
        seconds.append(time.perf_counter() - start)
        time.sleep(0.5)  # until its results are released
    return min(seconds)


with ibstack.connect() as client:
    array = da.random.default_rng(0).random((8192, 8192), chunks=(1024, 8192)).persist()
    frame = dd.from_dask_array(da.random.default_rng(0).integers(0, 10**6, (2**22, 4), chunks=(2**19, 4)), list("abcd"))
    frame = frame.persist()
    wait([array, frame])
    transpose = best_of_three(lambda: wait(array.T.rechunk(array.chunks, method="tasks").persist()))
    shuffle = best_of_three(lambda: wait(frame.shuffle("a", shuffle_method="p2p").persist()))
    print(json.dumps({"transpose, 512 MiB": transpose, "P2P shuffle, 128 MiB": shuffle}))
