"""Goes once through what every worker does at its start, before the fork.

Python, OpenSSL and Dask fill caches on first use. Filled here, they cost their time and memory once a node.
"""

import asyncio
from typing import Any

from distributed.comm import Comm, connect, listen
from distributed.protocol import to_serialize
from distributed.security import Security
from distributed.sizeof import safe_sizeof
from distributed.system_monitor import SystemMonitor

# Enough for the interpreter to specialise the code, which it does by writing to it.
_ROUNDS = 4


def warm_up(protocol: str, security: Security) -> None:
    """Starts neither threads nor UCX."""
    SystemMonitor(monitor_gil_contention=False).update()
    safe_sizeof({"": [(), set(), 0, 0.0, b"", None, True]})
    if protocol.startswith("tls"):  # the others would let a stranger in
        asyncio.run(_talk_to_self(protocol, security))


async def _talk_to_self(protocol: str, security: Security) -> None:
    async def answer(comm: Comm) -> None:
        await comm.write(await comm.read())
        await comm.close()

    message: dict[str, Any] = {"op": "rehearsal", "data": to_serialize(len)}
    async with listen(
        f"{protocol}://127.0.0.1:0", answer, deserialize=False, **security.get_listen_args("worker")
    ) as end:
        for _ in range(_ROUNDS):
            comm = await connect(end.contact_address, **security.get_connection_args("worker"))
            await comm.write(message)
            await comm.read()
            await comm.close()
