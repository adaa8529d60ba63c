"""Makes a client give up on a scheduler that will not come back. Dask's own tries to reconnect for a minute."""

from collections.abc import Awaitable, Callable
from typing import Any

from tornado.ioloop import PeriodicCallback

_LOOK_SECONDS = 3


def close_with_run(client: Any, has_ended: Callable[[], bool], final_messages: Callable[[], Awaitable[str]]) -> None:
    """`final_messages` are empty if the scheduler may still be there."""
    stock_reconnect = client._reconnect

    async def reconnect() -> None:
        if not (words := await final_messages()):
            await stock_reconnect()
            return
        client.scheduler_comm = None
        for state in list(client.futures.values()):
            state.cancel(reason="scheduler-connection-lost", msg=words)
        client.futures.clear()  # or closing would cancel them again, with no reason
        await client._close(fast=True)

    def look() -> None:
        """A scheduler that has lost its node closes no connection."""
        if client.status == "running" and client.scheduler_comm and has_ended():
            client.scheduler_comm.comm.abort()

    client._reconnect = reconnect
    timer = client._periodic_callbacks["ibstack"] = PeriodicCallback(look, _LOOK_SECONDS * 1000)
    client.loop.add_callback(timer.start)
