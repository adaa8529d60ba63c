"""Dask's Cluster, for a scheduler in another process."""

import asyncio
from collections.abc import Awaitable, Generator
from contextlib import suppress
from typing import Any, TypeVar

from dask.utils import parse_timedelta
from distributed import SchedulerPlugin, Security, exceptions
from distributed.core import Status, rpc
from distributed.deploy import Cluster
from distributed.protocol.pickle import dumps

Self = TypeVar("Self", bound="RemoteCluster")


class RemoteCluster(Cluster):
    """A subclass gives `launch`, `release`, `check` and `describe_scaling`."""

    def __init__(self, *, asynchronous: bool, loop: Any, name: str | None):
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._is_awaited = bool(self.called_from_running_loop)

    @property
    def is_awaited(self) -> bool:
        """Whether it was made to be used with `await`."""
        return self._is_awaited

    async def launch(self) -> tuple[str, Security]:
        """The scheduler's address, once it is up."""
        raise NotImplementedError

    def release(self) -> None:
        """Ends the scheduler and its workers. It may block."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises if no worker can come any more."""
        raise NotImplementedError

    def describe_scaling(self) -> str:
        """HTML for the notebook's widget."""
        raise NotImplementedError

    async def connected(self) -> None:
        """Called once, when the scheduler can be talked to."""

    async def settle(self) -> None:
        """Awaiting the cluster waits for this too."""

    async def register_plugin(self, plugin: SchedulerPlugin) -> None:
        assert self.scheduler_comm
        await self.scheduler_comm.register_scheduler_plugin(plugin=dumps(plugin), name=None, idempotent=False)

    def log(self, line: str) -> None:
        """For get_logs()."""
        self._log(line)

    def start_now(self) -> None:
        self._loop_runner.start()
        self.sync(self._start_once)

    def __await__(self: Self) -> Generator[Any, None, Self]:
        return self._start_once().__await__()

    async def _start_once(self: Self) -> Self:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        await self._starting
        await self.settle()
        return self

    async def _start(self) -> None:
        self.status = Status.starting
        try:
            address, security = await self.launch()
            self.scheduler_comm = rpc(address, connection_args=security.get_connection_args("client"))
            await self.connected()
            await super()._start()
        except BaseException:
            await self._close()
            raise

    async def _disconnect(self) -> None:
        """From here on the status is `closed`, by which clients know that the scheduler's end is no fault."""
        with suppress(OSError):
            await super()._close()
        self.status = Status.closed

    async def _close(self) -> None:
        async def close() -> None:
            await self._disconnect()
            await asyncio.to_thread(self.release)

        self._closing = self._closing or asyncio.ensure_future(close())
        await self._closing

    def close(self, timeout: float | None = None) -> Awaitable[None] | None:
        if self.asynchronous:
            return asyncio.ensure_future(asyncio.wait_for(self._close(), timeout))
        try:
            if self.status != Status.closed and self._loop_runner.is_started():
                self.sync(self._disconnect, callback_timeout=timeout)
        finally:
            self.status = Status.closed
            self.release()  # In this thread: as Python exits, no other can be started.
            self._loop_runner.stop()
        return None

    async def _wait_for_workers(self, n_workers: int = 0, timeout: Any = None) -> None:
        """Dask's own has the scheduler list every worker ten times a second, and waits for ever on a failed run."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + parse_timedelta(timeout) if timeout else None
        while (present := len(self.scheduler_info["workers"])) < n_workers:
            self.check()
            if deadline and clock() > deadline:
                raise _too_few(present, n_workers, timeout)
            await asyncio.sleep(0.1)
        await super()._wait_for_workers(n_workers, timeout)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        with suppress(KeyError):  # of a worker that a fresh list has dropped already
            super()._update_worker_status(op, msg)

    def _scaling_status(self) -> str:
        return self.describe_scaling()


def _too_few(present: int, wanted: int, timeout: Any) -> TimeoutError:
    if hasattr(exceptions, "WorkerStartTimeoutError"):  # not in Dask 2025.5
        return exceptions.WorkerStartTimeoutError(present, wanted, timeout)
    return TimeoutError(f"Only {present}/{wanted} workers arrived after {timeout}")
