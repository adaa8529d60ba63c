"""What the tests that hold SLURMCluster against dask-jobqueue share."""
