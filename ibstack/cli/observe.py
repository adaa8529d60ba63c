"""status, logs and dashboard."""

from __future__ import annotations

import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.gpu_table import gpu_table
from ibstack.cli.options import JsonFlag, RunArgument
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import IbstackError, InputError
from ibstack.core.units import parse_duration, plural

if TYPE_CHECKING:
    from ibstack.host.runs.status import Status

_WATCH_SECONDS = 2


def status(
    run: RunArgument = None,
    every: Annotated[bool, typer.Option("--all", help="List all of your runs.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the run ends.")] = False,
    prune: Annotated[str | None, typer.Option(metavar="AGE", help="Remove runs that ended this long ago.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's state, nodes, workers, transport and time left.

    Example: ibstack status --watch
    """
    from ibstack.host.runs import lifecycle
    from ibstack.host.runs.status import all_statuses, status_of

    chosen = [name for name, on in (("RUN", run), ("--all", every), ("--prune", prune)) if on]
    if len(chosen) > 1 or (watch and (every or prune)):
        words = " and ".join([*chosen, "--watch"][:2])
        raise InputError(f"{words} do not go together.", "--all and --prune concern all runs, and take only --json.")
    if prune is not None:
        removed = lifecycle.prune(parse_duration(prune))
        print_json({"removed": removed}) if as_json else print(f"Removed {plural(len(removed), 'run')}.")
        return
    if every:
        statuses = all_statuses()
        print_json(statuses) if as_json else print(_listing(statuses))
        return
    directory, answer = lifecycle.select_and_ask(run)
    if not watch:
        current = status_of(directory, answer)
        print_json(current) if as_json else print(_description(current))
        return
    queue = lifecycle.QueueWatch(directory, answer)
    with suppress(KeyboardInterrupt):
        _watch(lambda: status_of(directory, queue.latest()), as_json)


def _watch(look: Callable[[], Status], as_json: bool) -> None:
    """Redraws a terminal. Elsewhere it prints each change; as JSON, on one line."""
    redraw, shown = sys.stdout.isatty() and not as_json, None
    while True:
        current = look()
        if redraw:
            print(f"\033[H\033[2J{_description(current)}", flush=True)
        elif replace(current, time_left=None) != shown:
            print(json.dumps(current.to_json()) if as_json else _description(current) + "\n", flush=True)
        shown = replace(current, time_left=None)
        if current.state in ("stopped", "failed"):
            return
        time.sleep(_WATCH_SECONDS)


def _listing(statuses: list[Status]) -> str:
    rows = [
        (
            s.name,
            s.state,
            f"{s.workers}/{s.expected_workers}",
            time.strftime("%F %R", time.localtime(s.created)),
            s.reason,
        )
        for s in statuses
    ]
    return table([("RUN", "STATE", "WORKERS", "SUBMITTED", "REASON"), *rows]) if rows else "There are no runs."


def _description(status: Status) -> str:
    from ibstack.host.runs.status import time_left_in_words

    facts = {
        "Run": status.name,
        "State": ": ".join(filter(None, [status.state, status.reason])),
        "Cluster": status.cluster,
        "Workers": status.address and f"{status.workers:,} of {status.expected_workers:,}",
        "Clients": status.address and str(status.clients),
        "Scheduler": status.address,
        "Shuffle": status.address and {"node": "ibstack's", "dask": "Dask's own"}.get(status.shuffle),
        "Time left": time_left_in_words(status),
        "Image": status.image,
        "ibstack": status.version,
        "Logs": f"{status.directory}/logs",
    }
    parts = [table((name, value) for name, value in facts.items() if value)]
    if status.address and len(status.pools) > 1:
        sizes = [(pool.name, f"{pool.workers:,} of {pool.expected_workers:,}") for pool in status.pools]
        parts.append(table([("POOL", "WORKERS"), *sizes]))
    if status.nodes:
        rows = [(n.host, n.address, n.workers, n.restarts, n.transport) for n in status.nodes]
        parts.append(table([("NODE", "ADDRESS", "WORKERS", "RESTARTS", "TRANSPORT"), *rows]))
    if gpu_workers := gpu_table(status):
        parts.append(gpu_workers)
    if status.notes:
        parts.append("\n".join(f"Note: {note}" for note in status.notes))
    return "\n\n".join(parts)


def logs(
    run: RunArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    role: Annotated[str | None, typer.Option(metavar="scheduler|workers|clients", help="Only this role.")] = None,
    node: Annotated[str | None, typer.Option(metavar="HOST", help="Only jobs on this node.")] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only warnings, errors and tracebacks.")] = False,
) -> None:
    """Print a run's logs.

    Example: ibstack logs --follow --role workers --errors
    """
    from ibstack.host.runs.lifecycle import select_run
    from ibstack.host.runs.logs import LogFilter, read_logs

    wanted = LogFilter.checked(role, node, errors)
    directory, printed = select_run(run), False
    with suppress(KeyboardInterrupt):
        for text in read_logs(directory, wanted, follow=follow):
            print(text, end="", flush=follow)
            printed = True
    if not printed:
        print_remark(f"Run {directory.name} has logged nothing {'of that kind' if role or node or errors else 'yet'}.")


def dashboard(
    run: RunArgument = None,
    print_only: Annotated[bool, typer.Option("--print", help="Print the tunnel's command, and open nothing.")] = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The tunnel's local port.")] = 8787,
    as_json: JsonFlag = False,
) -> None:
    """Print the link to a run's dashboard, and open a tunnel to it if this machine needs one.

    Example: ibstack dashboard --print
    """
    from ibstack.host.runs.dashboard import find_dashboard
    from ibstack.host.runs.lifecycle import select_run

    route = find_dashboard(select_run(run), port)
    if as_json:
        print_json(route)
        return
    print(f"Dashboard: {route.url}")
    if route.link != route.url:
        print(f"By distributed.dashboard.link: {route.link}")
    if route.tunnel:
        print(f"Tunnel from this machine:  {shlex.join(route.tunnel)}")
    print(f"Tunnel from your computer: {shlex.join(route.tunnel_from_outside)}")
    print(f"Through that tunnel:       {route.url_from_outside}", flush=True)
    if route.tunnel and not print_only and sys.stdout.isatty():
        print_remark("Opening the tunnel from this machine. Ctrl-C closes it.")
        try:
            os.execvp(route.tunnel[0], route.tunnel)
        except OSError as error:
            raise IbstackError("ssh is not on your PATH.", "run one of the commands above where it is.") from error
