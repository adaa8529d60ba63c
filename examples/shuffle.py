"""Shuffle a dataframe between all workers, so that rows with the same key meet.

ibstack run --workers 8 examples/shuffle.py --rows 1000000
"""

import argparse

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

KEYS = 1000


def make_partition(rows: range) -> pd.DataFrame:
    numbers = np.arange(rows.start, rows.stop)
    return pd.DataFrame({"key": numbers % KEYS, "value": numbers})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=1_000_000)
rows = parser.parse_args().rows

# Under `ibstack run` and `ibstack exec`, a plain Client() connects to the run.
with Client() as client:
    step = -(-rows // (2 * len(client.nthreads())))
    frame = dd.from_map(make_partition, [range(start, min(start + step, rows)) for start in range(0, rows, step)])
    # Each key is now in one partition alone, so the partitions' sums need no merging.
    sums = frame.shuffle("key").map_partitions(lambda part: part.groupby("key")["value"].sum()).compute()
    print(f"{len(sums)} keys, total {sums.sum()}")
