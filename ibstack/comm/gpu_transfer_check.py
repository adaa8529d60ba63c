"""Lets a process hand GPU memory to UCX, once a small transfer has shown that it works."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from ibstack.comm import gpu_memory, libucp, transports
from ibstack.comm.ucx_worker import UcxWorker, open_worker

logger = logging.getLogger(__name__)
_BYTES = 2**18
_SECONDS = 20


@cache
def why_not_gpu_memory() -> str:
    """Empty if tls-ucx may send from the GPU from now on. Call it once the process has its context and allocator."""
    if not transports.cuda_transports(transports.wanted()):
        return "UCX_TLS has no CUDA transport"
    if not transports.reach_of_gpu_memory(transports.wanted()):
        return "there is neither GPUDirect RDMA nor CUDA IPC"
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller's may have a loop already.
            thread.submit(asyncio.run, asyncio.wait_for(_send_to_self(), _SECONDS)).result()
    except Exception as error:
        reason = f"a trial transfer failed: {str(error).rstrip('.') or type(error).__name__}"
        logger.warning("GPU data goes through host memory, because %s.", reason)
        return reason
    gpu_memory.is_enabled = True
    return ""


async def _send_to_self() -> None:
    import rmm

    gpu_memory.enter_context()
    try:
        context = transports.context(gpu=True)
    except libucp.UcxError as error:
        raise libucp.UcxError(f"UCX has no working CUDA module ({error})") from None
    if not libucp.knows_gpu_memory(context):  # It would take a GPU's address for the host's, and crash.
        raise libucp.UcxError("UCX has found no GPU")
    sender, receiver = (UcxWorker(open_worker(context), asyncio.get_running_loop()) for _ in range(2))
    try:
        sample = os.urandom(_BYTES)
        source, target = rmm.DeviceBuffer.to_device(sample), gpu_memory.allocate(_BYTES)
        gpu_memory.wait_for_gpu()
        endpoint = sender.connect(receiver.address, lambda: None)
        await asyncio.gather(sender.send(endpoint, 1, [source]).wait(), receiver.receive(1, [target]).wait())
        if target.tobytes() != sample:
            raise libucp.UcxError("the data arrived changed")
    finally:
        sender.close()
        receiver.close()
