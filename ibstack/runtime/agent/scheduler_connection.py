"""The agent's line to the scheduler."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, cast

from distributed.comm import Comm, CommClosedError, connect
from distributed.core import error_message
from distributed.security import Security

from ibstack.core.errors import IbstackError
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NodeState
from ibstack.runtime.agent.gpu_supervisor import GpuSupervisor
from ibstack.runtime.agent.nanny import NodeNanny
from ibstack.runtime.agent.supervisor import Supervisor
from ibstack.runtime.messages import Reply, Request, Welcome
from ibstack.runtime.startup.scheduler_address import AGENT_OPERATION, Contact

_CONNECT_SECONDS = 30


class SchedulerLost(Exception):
    def __init__(self, message: str, *, frozen: bool = False):
        super().__init__(message)
        self.frozen = frozen


class AgentLink:
    def __init__(self, supervisor: Supervisor | GpuSupervisor, nanny: NodeNanny | None):
        """GPU workers have real nannies, with which the scheduler talks itself."""
        self._supervisor, self._nanny = supervisor, nanny
        self._nannys_turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.dismissed = asyncio.Event()

    async def serve(self, contact: Contact, security: Security, report: NodeState, run: RunDirectory) -> None:
        """Reports in, starts the workers, and answers the scheduler until the line breaks."""
        patience = run.record.spec.scheduler.grace

        async def next_message() -> Any:
            reading = asyncio.ensure_future(comm.read())
            try:
                while not (await asyncio.wait([reading], timeout=patience))[0]:
                    if not await asyncio.to_thread(run.is_busy, patience):
                        raise asyncio.TimeoutError
                return reading.result()
            finally:
                reading.cancel()

        address = contact.for_agents
        try:
            comm = await connect(address, _CONNECT_SECONDS, **security.get_connection_args("worker"))
            if contact.shares_port:
                await comm.write({"op": AGENT_OPERATION, "reply": False})
            await comm.write(encode(report))
            self._in_background(self._start(await next_message()))
            while True:
                self._in_background(self._reply(comm, await next_message()))
        except asyncio.TimeoutError as error:
            raise SchedulerLost(f"the scheduler froze: it gave no sign for {patience} s", frozen=True) from error
        except CommClosedError as error:
            raise SchedulerLost("the scheduler's connection broke") from error
        except OSError as error:
            raise SchedulerLost(f"the scheduler cannot be reached at {address}") from error

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _start(self, welcome: Welcome) -> None:
        try:
            async with self._nannys_turn:
                await self._nanny.start(welcome["plugins"]) if self._nanny else self._supervisor.start()
        except Exception as error:
            if not self._supervisor.finished.done():
                self._supervisor.finished.set_exception(error)

    async def _reply(self, comm: Comm, request: Request) -> None:
        number = request.pop("number")
        try:
            answer = await self._answer(request.pop("op"), request)
        except Exception as error:  # A client may lack ibstack, and so its errors.
            answer = error_message(RuntimeError(str(error)) if isinstance(error, IbstackError) else error)
        with suppress(CommClosedError):
            await comm.write(Reply(number=number, answer=answer))

    async def _answer(self, operation: str, request: Request) -> Any:
        if operation == "ping":
            return self._supervisor.news()
        if operation == "leave":
            self._supervisor.wind_down()
            self.dismissed.set()
        elif operation == "get_logs":
            return []
        elif operation == "restart" and isinstance(self._supervisor, Supervisor):
            await self._supervisor.restart(request["names"] and set(request["names"]), hung=request["hung"])
        elif self._nanny:
            async with self._nannys_turn:
                return await self._as_nanny(self._nanny, operation, request)
        return {"status": "OK"}

    async def _as_nanny(self, nanny: NodeNanny, operation: str, request: Request) -> Any:
        if operation == "run":
            return await nanny.run(**cast(Any, request))
        if operation == "plugin_add":
            return {"status": "OK", "restart": await nanny.plugin_add(request["plugin"], request["name"])}
        if operation == "plugin_remove":
            await nanny.plugin_remove(request["name"])
        elif operation == "refresh":
            await nanny.try_preloads()
        else:
            raise NotImplementedError(f"ibstack's node agent has no nanny operation {operation}")
        return {"status": "OK"}
