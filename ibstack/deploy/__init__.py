"""The cluster objects of Python programs, which join the host side to a Dask client."""
