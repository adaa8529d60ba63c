"""Stands in for CuPy: an array in host memory that remembers which of Dask's serializers brought it."""

import os

import numpy
from distributed.protocol import cuda_deserialize, cuda_serialize, dask_deserialize, dask_serialize


class ndarray:
    __cuda_array_interface__ = None  # which is how dask-cuda knows GPU data

    def __init__(self, values, came_by=None):
        assert "CUDA_VISIBLE_DEVICES" in os.environ, "this process has no GPU"
        self.values, self.came_by = values, came_by
        self.nbytes = values.nbytes

    def __sizeof__(self):
        return self.nbytes

    def __eq__(self, other):
        return self.values == other.values


def asarray(values):
    return ndarray(numpy.asarray(values, dtype="u1"))


def _register(way, serialize, deserialize):
    serialize.register(ndarray)(lambda array: ({}, [array.values.data]))
    deserialize.register(ndarray)(lambda header, frames: ndarray(numpy.frombuffer(frames[0], "u1"), way))


_register("gpu memory", cuda_serialize, cuda_deserialize)
_register("host memory", dask_serialize, dask_deserialize)
