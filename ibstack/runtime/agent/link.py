"""The agent's line to the scheduler. The agent also stands in for Dask's nannies: plugins are set up here."""

from __future__ import annotations

import asyncio
import inspect
import pickle
import sys
from pathlib import Path
from typing import Any

from distributed.comm import CommClosedError, connect
from distributed.core import error_message
from distributed.security import Security
from distributed.worker import run as run_function

from ibstack.runtime.agent.supervisor import Supervisor

_CONNECT_SECONDS = 30


class SchedulerLost(Exception):
    def __init__(self, message: str, *, frozen: bool = False):
        super().__init__(message)
        self.frozen = frozen


class AgentLink:
    """Nanny plugins get this object as their nanny."""

    def __init__(self, supervisor: Supervisor, directory: Path):
        self.env = supervisor.env
        self.local_directory = str(directory)
        self.plugins: dict[str, Any] = {}
        self._supervisor = supervisor
        self.dismissed = asyncio.Event()

    async def serve(self, address: str, security: Security, report: dict[str, Any], patience: float) -> None:
        """Reports in, starts the workers, and answers the scheduler until the line breaks."""
        try:
            comm = await connect(address, _CONNECT_SECONDS, **security.get_connection_args("worker"))
            await comm.write(report)
            for name, plugin in (await asyncio.wait_for(comm.read(), patience))["plugins"].items():
                await self.plugin_add(plugin, name)
            self._supervisor.start()
            while True:
                message = dict(await asyncio.wait_for(comm.read(), patience))
                await comm.write(await self._answer(message.pop("op"), message))
        except asyncio.TimeoutError as error:
            raise SchedulerLost(f"the scheduler froze: it gave no sign for {patience} s", frozen=True) from error
        except CommClosedError as error:
            raise SchedulerLost("the scheduler's connection broke") from error
        except OSError as error:
            raise SchedulerLost(f"the scheduler cannot be reached at {address}") from error

    async def _answer(self, operation: str, arguments: dict[str, Any]) -> Any:
        try:
            if operation == "ping":
                return {"restarts": self._supervisor.restarts}
            if operation == "run":
                return await run_function(self, None, **arguments)
            if operation == "plugin_add":
                await self.plugin_add(arguments["plugin"], arguments["name"])
            elif operation == "plugin_remove":
                await self._call(self.plugins.pop(arguments["name"]), "teardown")
            elif operation == "restart":
                self._supervisor.restart(arguments["names"])
            elif operation == "leave":
                self._supervisor.wind_down()
                self.dismissed.set()
            elif operation == "get_logs":
                return []
            else:
                raise NotImplementedError(f"ibstack's node agent has no nanny operation {operation}")
        except Exception as error:
            return error_message(error)
        return {"status": "OK"}

    async def plugin_add(self, pickled: bytes, name: str) -> None:
        plugin = self.plugins[name] = pickle.loads(pickled)
        before = list(sys.path)
        await self._call(plugin, "setup")
        # A spawned worker would inherit these. The fork server was forked before them.
        self._supervisor.path += [entry for entry in sys.path if entry not in before]
        if getattr(plugin, "restart", False):
            await self.restart()

    async def restart(self, **_: Any) -> None:
        self._supervisor.restart()

    async def _call(self, plugin: Any, hook: str) -> None:
        if hasattr(plugin, hook) and inspect.isawaitable(result := getattr(plugin, hook)(nanny=self)):
            await result
