"""Gives a run that `scale` has grown the timeouts of its new size."""

import asyncio
from contextlib import suppress
from typing import Any

import dask.config
from distributed import Scheduler, WorkerPlugin
from distributed.protocol.pickle import dumps

from ibstack.core.files import write_json
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup.dask_settings import nested, run_config


async def adopt_size(run: RunDirectory, scheduler: Scheduler, spec: Spec) -> None:
    first = run_config(run, run.record.spec)
    config = {key: value for key, value in run_config(run, spec).items() if value != first.get(key)}

    # Defined here, it travels by value: a stock worker may have joined, which has no ibstack.
    class NewSize(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            dask.config.set(config)

    NewSize().setup(None)
    with suppress(OSError):
        await asyncio.to_thread(write_json, run.dask_config_file, nested(run_config(run, spec)))
    with suppress(OSError):  # A worker that dies meanwhile gets it when it comes back.
        await scheduler.register_worker_plugin(None, dumps(NewSize()), "ibstack-size", idempotent=False)
