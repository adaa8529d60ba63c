"""The tls-ucx:// back end for Dask: messages over TLS, large frames over UCX."""
