"""netcdf_to_zarr.py PATTERN OUTPUT: turns files that each hold a stretch of time into a store of whole time series."""

import sys

import xarray as xr
from distributed import Client

pattern, output = sys.argv[1:]

with Client():
    maps = xr.open_mfdataset(pattern, parallel=True)
    series = maps.chunk({"time": -1, "lat": 30, "lon": 60})
    series.drop_encoding().to_zarr(output, mode="w", consolidated=False)
    print(f"Wrote {output}: {dict(series.sizes)}")
