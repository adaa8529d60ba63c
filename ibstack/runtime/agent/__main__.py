"""A node's agent: checks the fabric, imports once, and has the workers forked."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import socket
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibstack.core.backends.selection import backend_of
from ibstack.core.errors import IbstackError
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Failure, NodeState, RunState, scheduler_failed
from ibstack.core.slurm.jobs import Array
from ibstack.core.units import plural
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.gpu_supervisor import GpuSupervisor
from ibstack.runtime.agent.memory import memory_limit
from ibstack.runtime.agent.node import Node, ServerSource
from ibstack.runtime.agent.placement import place
from ibstack.runtime.agent.restarts import Slot
from ibstack.runtime.agent.scratch import scratch_warning
from ibstack.runtime.code_folders import job_module_folders
from ibstack.runtime.gpu.devices import claim_gpus
from ibstack.runtime.job_script import JobScript
from ibstack.runtime.startup.dask_settings import configure_job
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import preflight
from ibstack.runtime.startup.scheduler_address import scheduler_contact

if TYPE_CHECKING:
    from distributed.security import Security

    from ibstack.runtime.agent.nanny import NodeNanny
    from ibstack.runtime.agent.supervisor import Supervisor
    from ibstack.runtime.agent.worker import WorkerTemplate
    from ibstack.runtime.gpu.devices import Gpu

logger = logging.getLogger("ibstack.agent")
# slurm/workers.sbatch knows this status.
_LOST_SCHEDULER = 3
_PARTING_SECONDS = 3
# How many workers of the whole run may be in their handshake at once.
_JOINING_AT_ONCE = 512


@dataclass
class Agent:
    run: RunDirectory
    scratch: Path
    array: Array
    index: int

    def __post_init__(self) -> None:
        self.entered = time.time()
        self.spec = self.run.current_spec()
        self.group = self.run.record.group(self.array.group)
        self.name = self.array.node_id(self.index)
        self.workers = self.array.workers_on(self.index)
        self.warnings: list[str] = []

    def main(self) -> int:
        from_scheduler = self.run.state()
        network = self._resolve_network(from_scheduler)  # fails before the imports take their time
        gpus = claim_gpus(self.workers) if self.group.gres else []
        self.warnings = preflight(network)
        configure_job(self.run)
        from ibstack.runtime.agent.worker import WorkerTemplate
        from ibstack.runtime.dask_internals.security import RunSecurity
        from ibstack.runtime.startup.preload import import_libraries

        # Last, so that a user's random.py cannot take the place of a library's.
        sys.path += [str(self.scratch / "uploads"), *job_module_folders(self.run.record)]
        (self.scratch / "uploads").mkdir()
        if not gpus:  # GPU workers are spawned, and do their own imports.
            import_libraries(self.spec.protocol, self.run.record.preloads, memory_limit(self.group))
        imported = time.time()
        state = from_scheduler or self._wait_for_scheduler()
        if not state:
            return _LOST_SCHEDULER
        if not from_scheduler:
            network = self._resolve_network(state)
        if gpus:
            security = RunSecurity(self.run.key_file, require_encryption=self.spec.protocol.startswith("tls"))
            gc.enable()
            return asyncio.run(self._supervise_gpus(gpus, network, security, state, imported))
        node = Node(
            self.run, self.spec, self.group, scheduler_contact(self.spec, state).for_workers, network, self.scratch
        )
        template = WorkerTemplate.prepare(node)
        channel = forkserver.start(template.run)
        gc.enable()
        return asyncio.run(self._supervise(channel, template, ServerSource(node), state, imported))

    def _resolve_network(self, state: RunState | None) -> Network:
        network = Network.resolve(self.spec, "workers", scheduler_contact(self.spec, state).host if state else "")
        network.apply()
        return network

    def _wait_for_scheduler(self) -> RunState | None:
        start = time.monotonic()
        while not (state := self.run.state()) and not self.run.end_file.exists():
            waited = time.monotonic() - start
            if waited > self.spec.startup_timeout:
                self.run.end(scheduler_failed("the scheduler did not come up within startup_timeout"))
            time.sleep(min(0.1 + waited / 10, 2))
        return state

    def _report(self, network: Network, imported: float) -> NodeState:
        notes = [*self.warnings, *(f"Passed over: {note}." for note in network.notes), *scratch_warning(self.scratch)]
        logger.info("Starting %s on %s, %s", plural(self.workers, "worker"), network.interface.ip, network.summary)
        for note in notes:
            logger.warning("%s", note)
        backend = backend_of(self.run.record, self.run.path, "workers")
        return NodeState(
            node=self.name,
            host=os.environ["IBSTACK_HOST"],
            group=self.group.name,
            address=network.interface.ip,
            interface=network.interface.name,
            transport=network.summary,
            rdma_devices=[port.name for port in network.policy.ports],
            notes=notes,
            job_started=float(os.environ["IBSTACK_JOB_STARTED"]),
            entered=self.entered,
            imported=imported,
            cpus=backend.granted(os.environ, self.workers * self.group.threads).cpus,
        )

    async def _supervise(
        self, channel: socket.socket, template: WorkerTemplate, source: ServerSource, state: RunState, imported: float
    ) -> int:
        import dask.config

        from ibstack.runtime.agent.nanny import NodeNanny
        from ibstack.runtime.agent.supervisor import Supervisor

        allowed = os.sched_getaffinity(0)
        places = place(self.workers, allowed, int(os.environ.get("SLURM_CPUS_ON_NODE", 0)))
        slots = [Slot(index, f"{self.name}-{index}", cpus) for index, cpus in enumerate(places)]
        share = _JOINING_AT_ONCE * self.workers // self.spec.most_workers
        fatal = int(memory_limit(self.group) * (dask.config.get("distributed.worker.memory.terminate") or 0))
        supervisor = Supervisor(channel, slots, self.scratch, fatal, pace=max(2, min(share, 2 * len(allowed))))
        nanny = NodeNanny(self.name, template.node, supervisor, source, template.security)
        report = self._report(template.node.network, imported)
        try:
            return await self._serve(supervisor, nanny, template.security, state, report)
        finally:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(nanny.tear_down(), _PARTING_SECONDS)

    async def _supervise_gpus(
        self, gpus: list[Gpu], network: Network, security: Security, state: RunState, imported: float
    ) -> int:
        pool, resources = self.spec.for_group(self.group.name), self.spec.resources_of(self.group.name, 0)
        record = replace(self.run.record, spec=replace(pool, resources=resources))
        scheduler = scheduler_contact(self.spec, state).for_workers
        with closing(
            GpuSupervisor(record, self.group, self.name, gpus, network, scheduler, self.scratch)
        ) as supervisor:
            self.warnings += supervisor.notes
            return await self._serve(supervisor, None, security, state, self._report(network, imported))

    async def _serve(
        self,
        supervisor: Supervisor | GpuSupervisor,
        nanny: NodeNanny | None,
        security: Security,
        state: RunState,
        report: NodeState,
    ) -> int:
        from ibstack.runtime.agent.scheduler_connection import AgentLink, SchedulerLost

        link = AgentLink(supervisor, nanny)
        JobScript(self.scratch)  # ends this process if the job script dies
        contact = scheduler_contact(self.spec, state)
        talking = asyncio.create_task(link.serve(contact, security, report, self.run))
        leaving = asyncio.create_task(link.dismissed.wait())
        endings: list[asyncio.Future[Any]] = [talking, leaving, supervisor.finished]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)

        if link.dismissed.is_set():
            await asyncio.wait([supervisor.finished], timeout=_PARTING_SECONDS)
        elif supervisor.finished.done():
            supervisor.finished.result()
        elif isinstance(lost := talking.exception(), SchedulerLost):
            logger.error("Leaving: %s.", lost)
            if lost.frozen and not self.run.has_heartbeat(within=self.spec.scheduler.grace / 2):
                self.run.end(scheduler_failed(f"{lost} (scheduler.grace)"))
            hint = backend_of(self.run.record, self.run.path, "scheduler").unreachable_hint.replace("HOST", state.host)
            self.record_error(IbstackError(f"{lost}.", hint))
            return _LOST_SCHEDULER
        else:
            talking.result()
        talking.add_done_callback(lambda task: task.cancelled() or task.exception())
        return 0

    def record_error(self, error: IbstackError) -> None:
        with suppress(OSError):
            write_record(self.run.nodes / f"{self.name}.json", Failure.of(error))


def main(run: str, scratch: str, number: str, group: str, tasks: str, width: str, workers: str, index: str) -> int:
    gc.disable()
    array = Array(int(number), group, int(tasks), int(width), int(workers))
    agent = Agent(RunDirectory(Path(run)), Path(scratch), array, int(index))
    try:
        return agent.main()
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        agent.record_error(error)
        return 1


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
