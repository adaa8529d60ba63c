"""The agent's line to the scheduler. The agent also stands in for Dask's nannies: plugins are set up here."""

import asyncio
import inspect
import pickle
import sys
from pathlib import Path
from typing import Any, cast

from distributed.comm import CommClosedError, connect
from distributed.core import error_message
from distributed.security import Security
from distributed.worker import run as run_function

from ibstack.core.records import encode
from ibstack.core.run.files import NodeState
from ibstack.runtime.agent.gpu_supervisor import GpuSupervisor
from ibstack.runtime.agent.supervisor import Supervisor
from ibstack.runtime.messages import Request, Welcome

_CONNECT_SECONDS = 30


class SchedulerLost(Exception):
    def __init__(self, message: str, *, frozen: bool = False):
        super().__init__(message)
        self.frozen = frozen


class AgentLink:
    """Nanny plugins get this object as their nanny."""

    def __init__(self, supervisor: Supervisor | GpuSupervisor, directory: Path):
        self.env = supervisor.env
        self.local_directory = str(directory)
        self.plugins: dict[str, Any] = {}
        self._supervisor = supervisor
        self.dismissed = asyncio.Event()

    async def serve(self, address: str, security: Security, report: NodeState, patience: float) -> None:
        """Reports in, starts the workers, and answers the scheduler until the line breaks."""
        try:
            comm = await connect(address, _CONNECT_SECONDS, **security.get_connection_args("worker"))
            await comm.write(encode(report))
            welcome: Welcome = await asyncio.wait_for(comm.read(), patience)
            for name, plugin in welcome["plugins"].items():
                await self.plugin_add(plugin, name)
            self._supervisor.start()
            while True:
                await comm.write(await self._answer(await asyncio.wait_for(comm.read(), patience)))
        except asyncio.TimeoutError as error:
            raise SchedulerLost(f"the scheduler froze: it gave no sign for {patience} s", frozen=True) from error
        except CommClosedError as error:
            raise SchedulerLost("the scheduler's connection broke") from error
        except OSError as error:
            raise SchedulerLost(f"the scheduler cannot be reached at {address}") from error

    async def _answer(self, request: Request) -> Any:
        operation = request.pop("op")
        try:
            if operation == "ping":
                return self._supervisor.news()
            if operation == "run":
                return await run_function(self, None, **cast(Any, request))
            if operation == "plugin_add":
                await self.plugin_add(request["plugin"], request["name"])
            elif operation == "plugin_remove":
                await self._call(self.plugins.pop(request["name"]), "teardown")
            elif operation == "restart":
                self._supervisor.restart(request["names"])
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
        if isinstance(self._supervisor, GpuSupervisor):
            return  # Its workers have real nannies, which get their plugins from the scheduler.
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
