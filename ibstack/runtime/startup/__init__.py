"""What every role does to its own process before it runs Dask."""
