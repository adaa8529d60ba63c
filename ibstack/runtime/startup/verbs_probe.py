"""Uses the RDMA devices as a worker would, and prints a line for each finding.

It is a process of its own, so that a hang can be ended, and so that UCX has not started in a parent that forks.
"""

import asyncio
import ctypes
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ibstack.comm import libucp, transports
from ibstack.comm.ucx_worker import UcxWorker, open_worker
from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, RDMA_OFF, attempt
from ibstack.core.libraries import load_library
from ibstack.core.units import MIB
from ibstack.runtime.startup import ucx_library

_REBUILD = "rebuild the image with `ibstack build`"
_ONE_STACK = "bind no verbs or UCX library of the host's, and leave LD_LIBRARY_PATH and LD_PRELOAD out of `env`."
_IBV_ACCESS_LOCAL_WRITE = 1


def load_libraries() -> str:
    """UCX itself drops a module that is missing or does not load, and says nothing."""
    try:
        if "ib" not in ucx_library.modules():
            raise IbstackError(
                f"the UCX in {ucx_library.module_folder().parent} was built without verbs.",
                f"{_REBUILD}, and do not install PyPI's libucx wheel over its UCX.",
            )
        ucx_library.load_module("ib")
    except OSError as error:
        raise IbstackError(
            f"UCX's verbs module does not load, so two stacks are mixed: {error}.", _ONE_STACK
        ) from error
    if mixed := ucx_library.mixed_stacks():
        raise IbstackError(f"{mixed[0]}.", _ONE_STACK)
    folder, verbs = ucx_library.module_folder().parent, min(ucx_library.loaded_copies("libibverbs"))
    return f"UCX {ucx_library.version()} with {verbs.name}, from {folder}"


def _verbs(name: str, *arguments: Any) -> Any:
    function = getattr(load_library("libibverbs.so.1"), name)
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


def register_memory(devices: Sequence[str]) -> str:
    known = ucx_library.verbs_devices()
    memory = ctypes.create_string_buffer(MIB)
    for device in devices:
        if device not in known:
            raise IbstackError(f"the image's libibverbs has no provider for {device}.", f"{_REBUILD}, or with --ofed.")
        context = _verbs("ibv_open_device", known[device])
        domain = context and _verbs("ibv_alloc_pd", context)
        if not (domain and _verbs("ibv_reg_mr", domain, memory, ctypes.c_size_t(MIB), _IBV_ACCESS_LOCAL_WRITE)):
            raise IbstackError(
                f"memory cannot be registered with {device}: {os.strerror(ctypes.get_errno())}.",
                f"`ibstack doctor --job` shows the node's driver and limits. Show it to your administrator, {RDMA_OFF}",
            )
    return f"memory is registered with {', '.join(devices)}"


async def _send_to_self() -> list[tuple[str, str]]:
    worker = UcxWorker(open_worker(transports.context()), asyncio.get_running_loop())
    endpoint = worker.connect(worker.address, lambda: None)
    sent, received = os.urandom(2**16), bytearray(2**16)
    await asyncio.gather(
        worker.receive(1, [memoryview(received)]).wait(), worker.send(endpoint, 1, [memoryview(sent)]).wait()
    )
    if received != sent:
        raise libucp.UcxError("the data came back changed")
    return libucp.lanes(endpoint)


def transfer() -> str:
    allowed = os.environ.get("UCX_TLS", "all")
    rdma = [name for name in transports.network_transports(allowed) if name != "tcp"]
    hint = f"remove UCX_TLS and UCX_NET_DEVICES from ucx.env if you have set them, {RDMA_OFF}"
    if not rdma:
        raise IbstackError(f"UCX_TLS={allowed} allows no RDMA transport.", hint)
    os.environ["UCX_TLS"] = ",".join(rdma)
    try:
        lanes = asyncio.run(_send_to_self())
    except libucp.UcxError as error:
        raise IbstackError(f"UCX offers no working RDMA transport: {error}.", hint) from error
    return "data went over " + ", ".join(dict.fromkeys("/".join(lane) for lane in lanes))


def main(devices: Sequence[str]) -> None:
    findings = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # UCX logs there
    for name, step in (("libraries", load_libraries), ("verbs", lambda: register_memory(devices)), ("UCX", transfer)):
        check = attempt(name, step)
        print(json.dumps(asdict(check)), file=findings, flush=True)
        if check.status == FAILED:
            return


if __name__ == "__main__":
    main(sys.argv[1:])
    os._exit(0)
