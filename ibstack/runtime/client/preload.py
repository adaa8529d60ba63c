"""Under `ibstack exec`, a bare Client() imports this before it connects, and so gets all that connect() does."""

import os
from pathlib import Path

from distributed import Client

from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.client.parting import follow_run
from ibstack.runtime.gpu.process import has_gpu, initialize

_run = RunDirectory(Path(os.environ["IBSTACK_RUN"]))
initialize(_run.record.spec, gpu=has_gpu(_run.record.spec))


def dask_setup(client: Client) -> None:
    if client.scheduler and client.scheduler.address == os.environ.get("DASK_SCHEDULER_ADDRESS"):
        follow_run(client, _run)
