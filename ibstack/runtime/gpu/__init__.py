"""GPU workers through dask-cuda, and the CUDA side of scheduler and clients. No module imports CUDA when it loads."""
