"""Makes a client's own modules importable on the scheduler and on all workers, later ones too."""

import asyncio
import os
import sys
from contextlib import suppress
from typing import Any

from distributed import Scheduler, WorkerPlugin
from distributed.protocol.pickle import dumps

from ibstack.runtime.code_folders import guard_libraries

_PATIENCE_SECONDS = 30


class CodeFolders:
    def __init__(self, scheduler: Scheduler, workdir: str):
        self._scheduler = scheduler
        # Those of editable packages are on every role's path as it is.
        self._known = set(map(os.path.realpath, sys.path)) - {workdir}
        self._telling: dict[str, asyncio.Future[Any]] = {}

    async def add(self, folders: list[str]) -> None:
        for folder in reversed(folders):
            if folder not in self._known and folder not in self._telling:
                self._telling[folder] = asyncio.ensure_future(self._tell(folder))
        if waiting := [self._telling[folder] for folder in folders if folder in self._telling]:
            await asyncio.wait(waiting, timeout=_PATIENCE_SECONDS)  # A busy worker must not keep a client out.

    async def _tell(self, folder: str) -> None:
        # Defined here, it travels by value: a stock worker may have joined, which has no ibstack.
        class FirstOnPath(WorkerPlugin):
            def setup(self, worker: Any) -> None:
                sys.path.insert(0, folder)

        guard_libraries(folder)
        FirstOnPath().setup(None)
        with suppress(OSError):  # A worker that dies meanwhile gets it when it comes back.
            await self._scheduler.register_worker_plugin(
                None, dumps(FirstOnPath()), f"ibstack-path-{folder}", idempotent=False
            )
