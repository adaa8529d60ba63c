"""join.py READINGS STATIONS OUTPUT: joins two Parquet tables, neither of which has to fit in one worker's memory."""

import sys

import dask.dataframe as dd
from distributed import Client

readings_path, stations_path, output = sys.argv[1:]

with Client():
    readings, stations = dd.read_parquet(readings_path), dd.read_parquet(stations_path)
    readings.merge(stations, on="station").to_parquet(output, overwrite=True)
    print(dd.read_parquet(output).groupby("region").rain.sum().compute().sort_index().to_string())
