"""Turn daily maps into time series, for which every chunk needs a part of every other.

ibstack run --workers 8 examples/rechunk.py
"""

import time

import dask.array as da
from distributed import Client, wait

# Under `ibstack run` and `ibstack exec`, a plain Client() connects to the run.
with Client():
    maps = da.ones((128, 512, 512), chunks=(1, 512, 512)).persist()
    wait(maps)
    start = time.perf_counter()
    # The limit keeps Dask from merging these small chunks first.
    series = maps.rechunk((128, 64, 64), method="p2p", block_size_limit=2**21).persist()
    wait(series)
    seconds = time.perf_counter() - start
    print(f"Rechunked {maps.npartitions} maps to {series.npartitions} time series in {seconds:.2f} s.")
    print(f"Sum of {series.nbytes // 2**20} MiB: {series.sum().compute():.0f}")
