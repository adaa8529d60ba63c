"""A worker process: from the fork to its exit status."""

import asyncio
import gc
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from distributed.security import Security

from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.forkserver import ForkRequest, WorkerEvent
from ibstack.runtime.agent.restarts import RETIRED, UNPLANNED_END
from ibstack.runtime.dask_internals.worker import QuietWorker, reseed
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preload import SetupPlugin


@dataclass(frozen=True)
class WorkerTemplate:
    """All that the workers of a node have in common, worked out once before the fork."""

    spec: Spec
    group: Group
    scheduler: str
    network: Network
    security: Security
    scratch: Path
    setups: list[ModuleType]

    def run(self, request: ForkRequest, channel: socket.socket) -> int:
        cpus = request.cpus
        if cpus:
            os.sched_setaffinity(0, cpus)
            os.environ.update(self.network.policy.variables(self.network.interface.name, cpus))
        os.environ.update(request.env)
        sys.path[:0] = request.path
        reseed()
        gc.enable()
        return asyncio.run(self._serve(request, channel))

    async def _serve(self, request: ForkRequest, channel: socket.socket) -> int:
        slot = request.slot
        worker = QuietWorker(
            self.scheduler,
            name=request.name,
            host=self.network.interface.ip,
            nthreads=self.group.threads,
            memory_limit=self.group.memory_per_worker,
            resources=self.spec.resources | ({"CPU": self.group.threads} if self.spec.gpus_per_node else {}) or None,
            local_directory=request.directory,
            security=self.security,
            death_timeout=self.spec.startup_timeout,
            # Until the scheduler sets the pace, a heartbeat must not compete with the workers still joining.
            heartbeat_interval=min(1 + self.spec.most_workers / 50, 60) * 1000,
            plugins=(SetupPlugin(self.setups),) if self.setups else (),
        )
        worker.on_first_task = lambda: forkserver.send(channel, WorkerEvent(slot, "worked"))
        await worker
        forkserver.send(channel, WorkerEvent(slot, "joined"))
        await worker.finished()
        sys.stdout.flush()
        # Leaving the loop would wait for tasks that still run.
        os._exit(RETIRED if worker.was_retired else UNPLANNED_END)
