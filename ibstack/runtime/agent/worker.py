"""A worker process: from the fork to its exit status."""

import asyncio
import gc
import os
import resource
import socket
import sys
from dataclasses import dataclass, replace
from importlib import import_module

import dask.config
from distributed.security import Security

from ibstack.comm import peer_memory
from ibstack.core.errors import IbstackError
from ibstack.core.run.files import Failure
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.forkserver import ForkRequest, WorkerEvent
from ibstack.runtime.agent.immortal import immortalise_imports
from ibstack.runtime.agent.memory import MemoryGauge, memory_limit
from ibstack.runtime.agent.node import Node
from ibstack.runtime.agent.restarts import CLOSE_SIGNAL, LIFETIME_OVER, RETIRED, UNPLANNED_END
from ibstack.runtime.agent.scratch import is_in_memory, is_on_local_disk, store_folder
from ibstack.runtime.agent.warm_up import warm_up
from ibstack.runtime.dask_internals.metering import METRIC, count_traffic, read_meter
from ibstack.runtime.dask_internals.running_tasks import RunningTasks
from ibstack.runtime.dask_internals.security import RunSecurity
from ibstack.runtime.dask_internals.shuffle_fit import shuffle_misfit
from ibstack.runtime.dask_internals.task_output import label_task_output
from ibstack.runtime.dask_internals.worker import QuietWorker, reseed
from ibstack.runtime.exchange.store import Store, can_share_files
from ibstack.runtime.messages import node_of
from ibstack.runtime.startup.preload import SetupPlugin, load_preloads

# For fewer, a few MiB each are not worth the time.
_MANY_WORKERS = 8


def _open_store(node: Node) -> Store | None:
    """None if this node's workers have to use Dask's own shuffle."""
    folder = store_folder(node.scratch)
    folder.mkdir(mode=0o700, exist_ok=True)
    overflow = node.run.path if is_in_memory(folder) else None
    if shuffle_misfit() or not can_share_files(folder) or (overflow and not can_share_files(overflow)):
        return None
    if "dask.array" in sys.modules:
        import_module("ibstack.runtime.exchange.arrays")
    if "dask.dataframe" in sys.modules:
        import_module("ibstack.runtime.exchange.frames")
    return Store("", folder, overflow, node.group.memory_per_worker, is_on_local_disk=is_on_local_disk(folder))


@dataclass(frozen=True)
class WorkerTemplate:
    """All that is worked out once, before the fork."""

    node: Node
    security: Security
    store: Store | None

    @staticmethod
    def prepare(node: Node) -> "WorkerTemplate":
        security = RunSecurity(node.run.key_file, require_encryption=node.spec.protocol.startswith("tls"))
        warm_up(node.spec.protocol, security)
        count_traffic(node.spec.protocol, has_rdma=bool(node.network.policy.ports))
        store = _open_store(node)
        if node.group.workers_per_node >= _MANY_WORKERS:
            immortalise_imports()
        # Frozen objects are never visited by the collector, so their pages stay shared.
        gc.freeze()
        return WorkerTemplate(node, security, store)

    def run(self, request: ForkRequest, channel: socket.socket) -> int:
        label_task_output(request.name)
        if request.cpus:
            os.sched_setaffinity(0, request.cpus)
            os.environ.update(self.node.network.policy.variables(self.node.network.interface.name, request.cpus))
        peer_memory.let_descendants_read(self.node.agent_pid)
        reseed()
        gc.enable()
        return asyncio.run(self._serve(request, channel))

    async def _serve(self, request: ForkRequest, channel: socket.socket) -> int:
        slot, spec, group = request.slot, self.node.spec, self.node.group
        try:
            setups = load_preloads(self.node.run.record.preloads)
        except IbstackError as error:
            forkserver.send(channel, WorkerEvent(slot, "failed", failure=Failure.of(error)))
            return 1
        worker = QuietWorker(
            self.node.scheduler,
            name=request.name,
            host=self.node.network.interface.ip,
            nthreads=group.threads,
            port=dask.config.get("ibstack.worker-ports", None),
            memory_limit=memory_limit(group),
            resources=spec.resources_of(group.name, group.threads) or None,
            local_directory=request.directory,
            security=self.security,
            death_timeout=spec.startup_timeout,
            # Beyond Dask's 512, an all-to-all would close connections and open them again, each with a handshake.
            connection_limit=max(512, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3),
            # Until the scheduler sets the pace, a heartbeat must not compete with the workers still joining.
            heartbeat_interval=min(1 + spec.most_workers / 50, 60) * 1000,
            plugins=(RunningTasks(request.directory), *([SetupPlugin(setups)] if setups else [])),
        )
        gauge = MemoryGauge(os.getpid(), group.workers_per_node, group.memory_per_worker)
        worker.monitor.get_process_memory = gauge.read  # type: ignore[method-assign]
        worker.metrics[METRIC] = read_meter
        if self.store:
            from ibstack.runtime.dask_internals.shuffle_run import join_store

            join_store(worker, replace(self.store, node=node_of(request.name), memory_in_use=gauge.read))
        worker.on_first_task = lambda: forkserver.send(channel, WorkerEvent(slot, "worked"))
        await worker
        asyncio.get_running_loop().add_signal_handler(CLOSE_SIGNAL, worker.loop.add_callback, worker.close_to_restart)
        forkserver.send(channel, WorkerEvent(slot, "joined"))
        await worker.finished()
        sys.stdout.flush()
        # Leaving the loop would wait for tasks that still run.
        os._exit(LIFETIME_OVER if worker.wants_restart else RETIRED if worker.was_retired else UNPLANNED_END)
