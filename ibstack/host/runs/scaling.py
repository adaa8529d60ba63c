"""Asks a run's scheduler for another size. It works from a container too: the scheduler's job calls Slurm."""

from __future__ import annotations

import os
import time
from dataclasses import replace

from ibstack.core.errors import IbstackError
from ibstack.core.files import read_json, write_json
from ibstack.core.planning.resources import make_plan
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.kinds import count
from ibstack.host.runs.lifecycle import adapter_for
from ibstack.host.slurm.site_reader import read_site

_REPLY_SECONDS = 180


def _check_against_site(run: RunDirectory, workers: int) -> None:
    """As submit would: a slip of the finger must not fill the queue with jobs that can never all run."""
    adapter, group = adapter_for(run), run.record.groups[0]
    if adapter.is_installed and workers > run.state().get("expected", group.workers):
        spec = replace(run.record.spec, workers=workers, adapt=None)
        # The run's own jobs are among the queued ones, and would count twice.
        make_plan(spec, replace(read_site(adapter), queued_jobs=0))


def request_size(run: RunDirectory, workers: int | str) -> bool:
    """True if the scheduler has acted; False if it will once it starts."""
    size = count(0).read(workers)
    if ending := run.ending():
        raise run.error_for(ending)
    _check_against_site(run, size)
    request = run.requests / f"{time.time_ns()}-{os.getpid()}.request"
    try:
        write_json(request, {"workers": size})
    except OSError as error:
        raise IbstackError(
            f"cannot write to the run directory {run.path}: {error.strerror}.",
            "free some space there, and ask again. The run keeps its size.",
        ) from error
    if not run.state():
        return False
    deadline, reply_file = time.monotonic() + _REPLY_SECONDS, request.with_suffix(".reply")
    while not (reply := read_json(reply_file)):
        if ending := run.ending():
            raise run.error_for(ending)
        if time.monotonic() > deadline:
            raise IbstackError(
                f"the scheduler of run {run.name} has not answered.",
                "it may still act; see `ibstack status`.",
            )
        time.sleep(0.2)
    reply_file.unlink()
    if "error" in reply:
        raise IbstackError(reply["error"], reply["hint"])
    return True
