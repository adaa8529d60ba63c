"""The jobs that the manual has a how-to for, with the commands and the output that it shows."""

import shutil
from itertools import pairwise

import pytest

from tests.lab.accounts import REPOSITORY
from tests.lab.manual import blocks


def follow(alice, name):
    """Types the page's first shell block, and holds its output against the text block that comes next."""
    shutil.copytree(REPOSITORY / "examples", alice.folder / "examples")
    page = blocks(REPOSITORY / "docs/how-to" / name)
    commands, shown = next(pair for pair in pairwise(page) if pair[0].language == "sh")
    active = {"CONDA_PREFIX": alice.lab.python[0].rpartition("/bin/")[0]}
    assert alice.run("bash", "-ec", commands.text, env=active).stdout == shown.text


@pytest.mark.slow
def test_netcdf_to_zarr(alice):
    import xarray

    follow(alice, "netcdf-to-zarr.md")
    written = xarray.open_zarr(alice.folder / "temperature.zarr", consolidated=False)
    assert written.temperature.data.chunksize == (365, 30, 60)
    assert written.equals(xarray.open_mfdataset(f"{alice.folder}/sample/*.nc"))


@pytest.mark.slow
def test_join(alice):
    import pandas

    follow(alice, "join.md")
    readings, stations, joined = (
        pandas.read_parquet(alice.folder / n) for n in ("sample/readings", "sample/stations", "joined")
    )
    expected = readings.merge(stations, on="station")
    assert joined.groupby("region").rain.sum().to_dict() == expected.groupby("region").rain.sum().to_dict()


def test_call_a_program(alice):
    follow(alice, "call-a-program.md")
