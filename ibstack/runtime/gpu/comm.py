"""ucx:// between processes with and without a GPU.

Stock distributed-ucxx sends GPU memory as such to any peer, and one with no GPU then drops the connection. Here a
process says in Dask's handshake that it can take GPU memory, and to any other peer that data goes through the host's.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

_KEY = "ibstack-cuda"
_ALL = ("cuda", "dask", "pickle", "error")


@cache
def moves_gpu_memory() -> bool:
    """Asked of the running UCX: one that has lost its CUDA module would take a GPU's address for the host's."""
    import ucxx

    return "cuda_copy" in ucxx.get_active_transports()


@cache
def install() -> None:
    from distributed_ucxx.ucxx import UCXXConnector, UCXXListener

    stock: Any = UCXXConnector.comm_class

    class MixedComm(stock):
        def handshake_info(self) -> dict[str, Any]:
            return {**super().handshake_info(), _KEY: moves_gpu_memory()}

        async def write(self, msg: Any, serializers: Collection[str] | None = None, on_error: str = "message") -> Any:
            if not (self.local_info.get(_KEY) and self.remote_info.get(_KEY)):
                serializers = [name for name in serializers or _ALL if name != "cuda"]
            return await super().write(msg, serializers, on_error)

    UCXXConnector.comm_class = UCXXListener.comm_class = MixedComm
