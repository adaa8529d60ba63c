"""Tells a client at once that its run has ended, and why."""

import asyncio
import logging
import time

from distributed import Client

from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.dask_internals.client import close_with_run

logger = logging.getLogger("distributed.client")
# The job scripts need a moment to record the end.
_REASON_SECONDS = 10
# A process that is dying closes its sockets one by one.
_DYING_SECONDS = 3


def follow_run(client: Client, run: RunDirectory) -> None:
    async def final_messages() -> str:
        if words := await _why_gone(run):
            logger.error("%s", words)
        return words

    close_with_run(client, run.end_file.exists, final_messages)


async def _why_gone(run: RunDirectory) -> str:
    start = time.monotonic()
    while not (ending := run.ending()) and (waited := time.monotonic() - start) < _REASON_SECONDS:
        if waited > _DYING_SECONDS and not await _refuses_connections(run):
            return ""
        await asyncio.sleep(0.2)
    if ending:
        return f"ibstack {run.error_for(ending)}"
    return f"The scheduler of ibstack run {run.name} has died. `ibstack status` says what became of it."


async def _refuses_connections(run: RunDirectory) -> bool:
    if not (state := run.state()):
        return True
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*state.control), 2)
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
