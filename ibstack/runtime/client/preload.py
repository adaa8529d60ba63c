"""What a Client does when it joins a run. connect() and `ibstack exec` both name this among Dask's preloads."""

import os
from pathlib import Path
from typing import Any

from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.client.parting import follow_run
from ibstack.runtime.code_folders import folders_to_share
from ibstack.runtime.dask_internals.dashboard_links import mend_links_to
from ibstack.runtime.gpu.process import has_gpu, initialize

runs: dict[str, RunDirectory] = {}
"""By their schedulers' addresses."""

if "IBSTACK_RUN" in os.environ and "DASK_SCHEDULER_ADDRESS" in os.environ:
    _run = runs[os.environ["DASK_SCHEDULER_ADDRESS"]] = RunDirectory(Path(os.environ["IBSTACK_RUN"]))
    initialize(_run.record.spec, gpu=has_gpu(_run.record.spec))  # Dask imports this before the client has a comm.


async def dask_setup(client: Any) -> None:
    if not (run := runs.get(client.scheduler.address)):
        return
    follow_run(client, run)
    if not (state := run.state()):
        return
    mend_links_to(state)
    if state.takes_code_folders and (folders := folders_to_share(run.record.workdir)):
        await client.scheduler.add_code_folders(folders=folders)
