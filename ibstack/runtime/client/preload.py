"""What a Client does once it is connected to a run. Joining names this among Dask's preloads."""

from typing import Any

from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.client.run_end import follow_run
from ibstack.runtime.code_folders import folders_to_share

runs: dict[str, RunDirectory] = {}
"""By their schedulers' addresses."""


async def dask_setup(client: Any) -> None:
    if not (run := runs.get(client.scheduler.address)):
        return
    follow_run(client, run)
    if folders := folders_to_share(run.record.shared_workdir):
        await client.scheduler.add_code_folders(folders=folders)
