"""submit, scale and stop."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.options import RUN_KEYS, JsonFlag, RunArgument, takes_settings
from ibstack.cli.output import print_json, print_remark, worker_progress
from ibstack.core.errors import IbstackError, InputError, OtherCluster
from ibstack.core.units import format_duration, format_hours, format_size, plural

if TYPE_CHECKING:
    from ibstack.core.run.directory import RunDirectory
    from ibstack.core.submission import Submission
    from ibstack.host.runs.status import Status
    from ibstack.host.settings.layers import Settings


@takes_settings(*RUN_KEYS, like=True)
def submit(
    settings: Settings,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the workers are ready.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch commands, and queue nothing.")] = False,
    site: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --dry-run: plan for the cluster that `doctor --bundle` saved here."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a scheduler and its workers on Slurm.

    Example: ibstack submit --workers 2000 --time 2h --wait
    """
    from ibstack.host.runs.preparation import prepare
    from ibstack.host.runs.status import status_of
    from ibstack.host.slurm.bundle import read_bundle

    if site and (settings.spec.here or not dry_run):
        raise InputError(
            "--site only plans, for the queue of another site.", "leave out --here." if dry_run else "add --dry-run."
        )
    saved_site = read_bundle(site).site(settings.spec) if site else None
    submission = prepare(settings.spec, dry_run=dry_run, saved_site=saved_site)
    if dry_run:
        _describe_plan(submission)
        resources, start_time = submission.resources, submission.expected_start
        if resources.core_seconds:
            estimate = f" Slurm expects to start the first worker job at {start_time}." if start_time else ""
            print_remark(
                f"At stake: {format_hours(resources.core_seconds)} core-hours, if the workers run to their limit.{estimate}"
            )
        if as_json:
            listed = [{"role": job.role, "argv": job.argv} for job in submission.jobs]
            print_json(
                {
                    "workers": resources.workers,
                    "nodes": resources.nodes,
                    "jobs": listed,
                    "core_seconds": resources.core_seconds,
                    "expected_start": start_time,
                }
            )
        else:
            print(*(shlex.join(job.argv) for job in submission.jobs), sep="\n")
        return
    run = start(submission)
    with _left_running_on_interrupt(run):
        if not as_json:
            print(f"Submitted run {run.name}.", flush=True)
        status = await_workers(run) if wait else status_of(run, [])
    if as_json:
        print_json(status)
        return
    if run.record.spec.python_env or not run.record.has_ibstack_image:
        print("Connect with `ibstack exec -- python SCRIPT`.")
    else:
        print("Connect with `ibstack exec -- python SCRIPT`, or with ibstack.connect() in the image:")
        print(f"  apptainer exec {shlex.quote(run.record.image)} python SCRIPT")
    if wait:
        print(readiness_summary(run, status))


@contextmanager
def _left_running_on_interrupt(run: RunDirectory) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_remark(f"\nRun {run.name} goes on. End it with `ibstack stop {run.name}`.")
        raise typer.Exit(130) from None


def _describe_plan(submission: Submission) -> None:
    spec = submission.record.spec
    for group in submission.resources.groups:
        own = spec.for_group(group.name)
        lasts = " to ".join(format_duration(time) for time in (own.min_time, own.time) if time)
        span = spec.all_pools()[group.name].adapt
        adapts = f" The number follows the load, from {span[0]:,} to {span[1]:,}." if span else ""
        heading = f"Pool {group.name}: " if group.name in spec.pools else ""
        nodes = sum(array.nodes for array in submission.resources.arrays if array.group == group.name)
        kind = "GPU worker" if group.gres else "CPU worker" if spec.has_gpus else "worker"
        print_remark(
            f"{heading}{plural(group.workers, kind)} on {plural(nodes, 'node')}, each with "
            f"{plural(group.threads, 'CPU' if group.gres else 'thread')} and {format_size(group.memory_per_worker)}, "
            f"for {lasts}.{adapts}"
        )
    foreign = f"{submission.record.python} of {spec.image}" if submission.record.is_foreign_image else ""
    if prefix := spec.python_env or foreign:
        versions = submission.record.versions
        print_remark(
            f"On {prefix}" + (": Python {python}, Dask {dask}.".format(**versions) if "dask" in versions else ".")
        )
    if names := submission.record.passed_names:
        print_remark(f"Passing {', '.join(names)}.")
    for note in submission.notes:
        print_remark(f"Note: {note}")


def start(submission: Submission) -> RunDirectory:
    from ibstack.host.runs import lifecycle
    from ibstack.host.runs.launch import launch

    lifecycle.cancel_leftover_jobs()
    try:
        run = launch(submission)
    except KeyboardInterrupt:
        print_remark("\nInterrupted. What was queued has been cancelled.")
        raise typer.Exit(130) from None
    _describe_plan(submission)
    return run


def await_workers(run: RunDirectory, exactly: int | None = None) -> Status:
    from ibstack.host.runs.readiness import wait_until_ready

    with worker_progress() as show:
        status = wait_until_ready(run, exactly, None, show, exactly=exactly is not None)
    for note in status.notes:
        print_remark(f"Note: {note}")
    return status


def readiness_summary(run: RunDirectory, status: Status) -> str:
    from ibstack.host.runs.readiness import startup_times

    transports = [node.transport for node in status.nodes]
    lines = [
        f"{status.protocol}, {plural(transports.count(kind), 'node')}: {kind}" for kind in dict.fromkeys(transports)
    ]
    times = startup_times(run)
    stages = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in times.items())
    lines.append(
        f"{plural(status.workers, 'worker')} ready" + (f" in {sum(times.values()):.1f} s: {stages}." if times else ".")
    )
    return "\n".join(lines)


def scale(
    workers: Annotated[str, typer.Argument(help="The number of workers to have.", metavar="WORKERS")],
    run: RunArgument = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the run has that many.")] = False,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Scale this pool.")] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Leave the site's limits to Slurm.")] = False,
) -> None:
    """Grow a run by new jobs, or shrink it by retiring nodes with their data moved first.

    Example: ibstack scale 4000
    """
    from ibstack.core.units import parse_count
    from ibstack.host.runs.lifecycle import select_run
    from ibstack.host.runs.scaling import pool_sizes, request_size

    directory = select_run(run)
    when = "" if request_size(directory, workers, pool=pool, check=not no_check) else " once its scheduler has started"
    subject = f"Pool {pool} of run" if pool else "Run"
    print(f"{subject} {directory.name} is going to {plural(parse_count(workers), 'worker')}{when}.", flush=True)
    if wait:
        sizes = pool_sizes(directory) | {pool or directory.record.groups[0].name: parse_count(workers)}
        with _left_running_on_interrupt(directory):
            status = await_workers(directory, sum(sizes.values()))
        print(f"{plural(status.workers, 'worker')} ready.")


def stop(
    run: RunArgument = None, every: Annotated[bool, typer.Option("--all", help="Stop all of your runs.")] = False
) -> None:
    """End a run, and give its nodes back.

    Example: ibstack stop brisk-otter
    """
    from ibstack.core.run.directory import all_runs
    from ibstack.host.runs import lifecycle, retries

    if run and every:
        raise InputError("RUN and --all do not go together.", "name one run, or stop them all.")
    if every:
        lifecycle.cancel_leftover_jobs()
        chosen = [found for found in all_runs() if not found.swept_file.exists() or retries.is_due(found)]
    else:
        chosen = [lifecycle.select_run(run)]
    errors = []
    for directory in chosen:
        earlier = directory.ending()
        try:
            retries.call_off(directory)
            lifecycle.stop(directory)
        except IbstackError as error:  # One run's trouble must not keep the others up.
            if every and isinstance(error, OtherCluster):
                print(f"Left run {directory.name} alone: it is on cluster {directory.record.cluster}.")
            else:
                errors.append(error)
            continue
        print(
            f"Run {directory.name} had already {earlier.state}: {earlier.reason.rstrip('.')}."
            if earlier
            else f"Stopped run {directory.name}."
        )
    if not chosen:
        print("No run is live.")
    for failure in errors[:-1]:
        print_remark(f"Error: {failure}")
    if errors:
        raise errors[-1]
