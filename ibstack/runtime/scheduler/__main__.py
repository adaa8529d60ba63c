"""The scheduler's job: starts Dask's scheduler, publishes its address, and watches over the run."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import secrets
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import open_files
from ibstack.core.files import write_json
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Ending, RunState
from ibstack.runtime.code_folders import job_module_folders
from ibstack.runtime.gpu.process import has_gpu, initialize
from ibstack.runtime.job_script import JobScript
from ibstack.runtime.startup.dask_settings import configure_job, nested, run_config
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import preflight, raise_on_failure
from ibstack.runtime.startup.scheduler_address import AGENT_OPERATION

if TYPE_CHECKING:
    from ibstack.runtime.scheduler.server import RunScheduler

logger = logging.getLogger("ibstack.scheduler")


async def start_scheduler(run: RunDirectory, network: Network, scratch: Path) -> RunScheduler:
    from ibstack.runtime.dask_internals.metering import count_traffic
    from ibstack.runtime.dask_internals.security import RunSecurity
    from ibstack.runtime.scheduler.server import RunScheduler

    spec = run.record.spec
    count_traffic(spec.protocol, has_rdma=bool(network.policy.ports))
    has_dashboard = ":" in spec.dashboard
    warnings.filterwarnings("ignore", "Port .* is already in use")
    scheduler = RunScheduler(
        host=network.interface.ip,
        port=_free_port(network.interface.ip, spec.scheduler.port),
        protocol=spec.protocol,
        security=RunSecurity(run.key_file, require_encryption=spec.protocol.startswith("tls")),
        dashboard=has_dashboard,
        dashboard_address=spec.dashboard if has_dashboard else "127.0.0.1:0",
        # With no dashboard, Dask still serves its other pages.
        dashboard_secret=secrets.token_hex(16) if spec.dashboard_secret or not has_dashboard else "",
        shuffle=spec.shuffle,
        local_directory=str(scratch),
    )
    await scheduler
    return scheduler


def _free_port(ip: str, wanted: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((ip, wanted))
        except OSError:
            logger.warning("Port %d is taken; using another.", wanted)
            return 0
        return int(probe.getsockname()[1])


async def serve(run: RunDirectory, network: Network, scratch: Path, notes: list[str]) -> None:
    from distributed.comm import listen

    from ibstack.runtime.scheduler.client_modules import CodeFolders
    from ibstack.runtime.scheduler.monitor import RunMonitor
    from ibstack.runtime.scheduler.server import tune_garbage_collector

    spec = run.record.spec
    scheduler = await start_scheduler(run, network, scratch)
    scheduler.handlers["add_code_folders"] = CodeFolders(scheduler, run.record.workdir).add
    scheduler.handlers[AGENT_OPERATION] = scheduler.agents.serve
    control = await listen(
        f"tls://{network.interface.ip}:0",
        scheduler.agents.serve,
        deserialize=False,
        **scheduler.security.get_listen_args("scheduler"),
    )
    # Clients probe this port, and each probe would be logged as a failed handshake.
    logging.getLogger("distributed.comm.tcp").addFilter(lambda line: control.listen_address not in line.getMessage())
    http: Any = scheduler.http_server
    first_state = RunState(
        address=scheduler.address,
        control=control.get_host_port(),
        host=os.environ["IBSTACK_HOST"],
        transport=network.summary,
        dashboard=(http.address, http.port) if ":" in spec.dashboard else None,
        dashboard_secret=scheduler.dashboard_secret,
        started=float(os.environ["IBSTACK_JOB_STARTED"]),
    )
    monitor = RunMonitor(run, scheduler, JobScript(scratch), first_state)
    for note in notes:
        monitor.fleet.note(note)
    write_json(run.dask_config_file, nested(run_config(run)))
    await monitor.publish()
    write_json(run.scheduler_file, scheduler.identity())
    logger.info("Scheduler at %s, %s", scheduler.address, network.summary)
    for note in network.notes:
        logger.warning("Passed over: %s", note)

    tune_garbage_collector()
    await monitor.watch()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(scheduler.close(), 20)


def main(run: RunDirectory, scratch: Path) -> int:
    gc.disable()
    try:
        network = Network.resolve(run.record.spec, "scheduler")
        gpu = has_gpu(run.record.spec)
        network.apply(gpu=gpu)
        notes = raise_on_failure(open_files(run.record.spec)) + preflight(network)
        configure_job(run)
        initialize(run.record.spec, gpu=gpu)
        sys.path += job_module_folders(run.record)
        asyncio.run(serve(run, network, scratch, notes))
    except IbstackError as error:
        print(f"Error: {error}", file=sys.stderr)
        reason = f"the scheduler on {os.environ['IBSTACK_HOST']} could not start: {error.message}"
        run.end(Ending.because("scheduler-failed", reason, error.hint))
        return 1
    finally:
        run.scheduler_file.unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    # Tearing down thousands of connections one by one serves nobody.
    os._exit(main(RunDirectory(Path(sys.argv[1])), Path(sys.argv[2])))
