"""What Dask's nanny does for its user: plugins, preloads and restarts, once for all workers of a node."""

import asyncio
import inspect
import logging
import pickle
import threading
from collections.abc import Coroutine
from functools import cached_property
from typing import Any

import dask.config
from distributed.core import Status, rpc
from distributed.preloading import process_preloads
from distributed.security import Security
from distributed.worker import run as run_function
from tornado.ioloop import IOLoop

from ibstack.core.errors import IbstackError
from ibstack.runtime.agent.node import Node, ServerSource
from ibstack.runtime.agent.supervisor import Supervisor

logger = logging.getLogger("ibstack.agent")


class NodeNanny:
    """Plugins and preloads get this as their nanny. They run in a thread, since pip alone can block for minutes."""

    status = Status.running

    def __init__(self, name: str, node: Node, supervisor: Supervisor, source: ServerSource, security: Security):
        self.name, self.security, self.nthreads = name, security, node.group.threads
        self.scheduler_addr, self.local_directory = node.scheduler, str(node.scratch / "uploads")
        self.env: dict[str, str] = {}
        self.plugins: dict[str, Any] = {}
        self._supervisor, self._source = supervisor, source
        self._agent_loop = asyncio.get_running_loop()
        self._preloads: list[Any] = []

    @cached_property
    def scheduler(self) -> rpc:
        return rpc(self.scheduler_addr, connection_args=self.security.get_connection_args("worker"))

    @property
    def loop(self) -> IOLoop:
        return IOLoop.current()

    async def restart(self, **_: Any) -> str:
        """For a plugin to call."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._restart_all(), self._agent_loop))
        return "OK"

    kill = restart

    async def start(self, plugins: dict[str, bytes]) -> None:
        if names := dask.config.get("distributed.nanny.preload"):
            try:
                await self._in_users_loop(self._start_preloads(names))
            except Exception as error:
                raise IbstackError(f"a nanny preload failed: {error!r}.", "check distributed.nanny.preload.") from error
        for name, plugin in plugins.items():
            try:
                await self._in_users_loop(self._set_up(plugin, name))
            except Exception:  # As in Dask, the workers start all the same.
                logger.exception("Nanny plugin %s failed to set up.", name)
        if names or plugins:
            await self._renew_server()
        self._supervisor.start()

    async def try_preloads(self) -> None:
        """Before a restart, so that a preload that no longer imports costs no worker."""
        await self._source.try_preloads(self._variables())

    async def plugin_add(self, pickled: bytes, name: str) -> bool:
        """Returns whether the plugin wants the workers restarted."""
        await self._in_users_loop(self._set_up(pickled, name))
        await self._renew_server()
        return bool(getattr(self.plugins[name], "restart", False))

    async def plugin_remove(self, name: str) -> None:
        await self._in_users_loop(self._call(self.plugins.pop(name), "teardown"))
        await self._renew_server()

    async def run(self, **request: Any) -> Any:
        before = dict(self.env)
        answer = await self._in_users_loop(run_function(self, None, **request))
        if self.env != before:
            await self._renew_server()
        return answer

    async def tear_down(self) -> None:
        ends = [preload.teardown() for preload in self._preloads]
        ends += [self._call(plugin, "teardown") for plugin in self.plugins.values()]
        for outcome in await asyncio.gather(*map(self._in_users_loop, ends), return_exceptions=True):
            if outcome:
                logger.error("A nanny's teardown failed.", exc_info=outcome)

    async def _restart_all(self) -> None:
        await self._renew_server()
        await self._supervisor.restart()

    async def _renew_server(self) -> None:
        """Libraries read variables and paths as they are imported, and the old server has imported them."""
        self._supervisor.fork_from(await self._source.start(self._variables()))

    def _variables(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.env.items()}

    async def _start_preloads(self, names: Any) -> None:
        arguments = dask.config.get("distributed.nanny.preload-argv")
        self._preloads = list(process_preloads(self, names, arguments, file_dir=self.local_directory))  # type: ignore[arg-type]
        for preload in self._preloads:
            await preload.start()

    async def _set_up(self, pickled: bytes, name: str) -> None:
        self.plugins[name] = pickle.loads(pickled)
        await self._call(self.plugins[name], "setup")

    async def _call(self, plugin: Any, hook: str) -> None:
        if hasattr(plugin, hook) and inspect.isawaitable(result := getattr(plugin, hook)(nanny=self)):
            await result

    @cached_property
    def _users_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    async def _in_users_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._users_loop))
