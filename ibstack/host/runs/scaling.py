"""Asks a run's scheduler for another size. It works from a container too: the scheduler's job calls Slurm."""

import math
import os
import time
from collections.abc import Collection
from dataclasses import replace

from ibstack.core.errors import IbstackError, InputError, suggest
from ibstack.core.planning.resources import plan_growth
from ibstack.core.records import read_record, write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import AdaptRequest, Failure, ScaleDone, ScaleRequest
from ibstack.core.settings.value_types import MAX_WORKERS, SPAN, count
from ibstack.core.slurm.site import Site
from ibstack.host.runs.lifecycle import adapter_for, is_on_other_cluster, list_jobs
from ibstack.host.slurm.site_reader import read_site

_REPLY_SECONDS = 180


def pool_sizes(run: RunDirectory) -> dict[str, int]:
    """The workers that each pool is meant to have."""
    state, (first, *others) = run.state(), run.record.groups
    if state and state.pools:
        return {pool.name: pool.expected_workers for pool in state.pools}
    fixed = {group.name: group.workers for group in others}
    return {first.name: state.expected - sum(fixed.values()) if state else first.workers} | fixed


def _find_pool(run: RunDirectory, pool: str | None) -> str:
    first, *others = (group.name for group in run.record.groups)
    if pool is not None and pool not in (first, *others):
        raise InputError(f"run {run.name} has no pool {pool}.", suggest(pool, [first, *others], "pools"))
    if pool in others and not run.runtime_file.exists():
        raise InputError(f"run {run.name} can scale only its GPU workers.", "submit it again with this ibstack.")
    return pool or first


def _plan_request(run: RunDirectory, workers: int, pool: str, *, check: bool) -> ScaleRequest:
    """As submit would: a slip of the finger must not fill the queue with jobs that can never all run."""
    record, adapter, size = run.record, adapter_for(run), pool_sizes(run)[pool]
    then = read_record(run.site_file, Site)  # Only a run that was planned for the queue has one.
    if not adapter.is_installed or workers <= size or not then or is_on_other_cluster(run):
        return ScaleRequest(workers)
    own = [row for row in list_jobs(run) if not row.ended]
    site = replace(read_site(adapter, record.job_names), routes=then.routes)
    # The run has been let in, which the listings may not show.
    site = replace(site, partitions={name: partition.open_to_all() for name, partition in site.partitions.items()})
    record = replace(record, spec=replace(record.spec, check=check and record.spec.check))
    held = sum(row.name == record.job_name("workers") for row in own)
    try:
        planned = plan_growth(record, site, pool, size=size, more=workers - size, held_jobs=held)
    except InputError as error:  # Its hint is about settings, which a live run cannot change.
        raise InputError(
            error.message, "ask for fewer workers, or leave it to Slurm with --no-check. The run keeps its size."
        ) from None
    return ScaleRequest(workers, planned.nodes_per_job)


def request_size(
    run: RunDirectory,
    workers: int | str,
    *,
    pool: str | None = None,
    drops_data: bool = False,
    leaving: Collection[str] = (),
    check: bool = True,
) -> bool:
    """True if the scheduler has acted; False if it will once it starts."""
    size = count(0).read(workers)
    run.raise_if_ended()
    pool = _find_pool(run, pool)
    planned = _plan_request(run, size, pool, check=check)
    return _send(run, replace(planned, pool=pool, drops_data=drops_data, leaving=tuple(leaving)))


def adapt_request(minimum: float, maximum: float, wait: int, target_duration: float | None = None) -> AdaptRequest:
    least, most = SPAN.read((minimum, MAX_WORKERS if maximum == math.inf else maximum))
    return AdaptRequest(least, most, wait, target_duration)


def request_adapt(run: RunDirectory, wish: AdaptRequest, pool: str | None = None) -> None:
    run.raise_if_ended()
    _send(run, ScaleRequest(wish.minimum, adapt=wish, pool=_find_pool(run, pool)))


def stop_adapting(run: RunDirectory) -> None:
    """The run keeps the size that it has."""
    if not run.ending() and run.state():
        _send(run, ScaleRequest(pool_sizes(run)[run.record.groups[0].name]))


def _send(run: RunDirectory, planned: ScaleRequest) -> bool:
    request = run.requests / f"{time.time_ns()}-{os.getpid()}.request"
    try:
        write_record(request, planned)
    except OSError as error:
        raise IbstackError(
            f"cannot write to the run directory {run.path}: {error.strerror}.",
            "free some space there, and ask again. The run keeps its size.",
        ) from error
    if not run.state():
        return False
    deadline, reply_file = time.monotonic() + _REPLY_SECONDS, request.with_suffix(".reply")
    while not (reply := read_record(reply_file, Failure) or read_record(reply_file, ScaleDone)):
        run.raise_if_ended()
        if time.monotonic() > deadline:
            raise IbstackError(
                f"the scheduler of run {run.name} has not answered.", "it may still act; see `ibstack status`."
            )
        time.sleep(0.2)
    reply_file.unlink()
    if isinstance(reply, Failure):
        raise IbstackError(reply.error, reply.hint)
    return True
