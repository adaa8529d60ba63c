"""Writes small inputs for netcdf_to_zarr.py and join.py into ./sample. It needs pandas and PyArrow, and for NetCDF xarray."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

folder, dice = Path("sample"), np.random.default_rng(0)


def write_netcdf():
    import xarray as xr

    for month in pd.period_range("2025-01", periods=12, freq="M"):
        days = pd.date_range(month.start_time, month.end_time, freq="D")
        values = dice.normal(288, 10, (len(days), 180, 360)).astype("f4")
        places = {"time": days, "lat": np.arange(-89.5, 90), "lon": np.arange(0.5, 360)}
        xr.Dataset({"temperature": (("time", "lat", "lon"), values)}, places).to_netcdf(folder / f"{month}.nc")


def write_tables():
    for name in ("readings", "stations"):
        (folder / name).mkdir(exist_ok=True)
    for part in range(8):
        readings = {"station": dice.integers(0, 400_000, 250_000), "rain": dice.integers(0, 50, 250_000)}
        pd.DataFrame(readings).to_parquet(folder / f"readings/{part}.parquet")
        station = np.arange(part, 400_000, 8)
        region = np.array(["east", "north", "south", "west"])[station % 4]
        pd.DataFrame({"station": station, "region": region}).to_parquet(folder / f"stations/{part}.parquet")


folder.mkdir(exist_ok=True)
{"netcdf": write_netcdf, "tables": write_tables}[sys.argv[1]]()
