"""exec and run."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli import runs
from ibstack.cli.options import RUN_KEYS, RunOption, takes_settings
from ibstack.cli.output import print_remark
from ibstack.core.errors import IbstackError, InputError
from ibstack.core.settings.spec import Spec

if TYPE_CHECKING:
    from ibstack.core.run.directory import RunDirectory
    from ibstack.host.runs.scripts import Script
    from ibstack.host.settings.layers import Settings


def execute(
    command: Annotated[list[str] | None, typer.Argument(help="Default: bash.", show_default=False)] = None,
    run: RunOption = None,
    print_only: Annotated[bool, typer.Option("--print", help="Print the apptainer command.")] = False,
    install_kernel: Annotated[
        bool, typer.Option("--install-kernel", help="Offer this to Jupyter as a kernel.")
    ] = False,
    bind: Annotated[list[str] | None, typer.Option(metavar="SOURCE[:TARGET[:ro]]", help="One more folder.")] = None,
    no_run: Annotated[
        bool,
        typer.Option(
            "--no-run",
            help="Join no run: not with --run, --print or --install-kernel.",
        ),
    ] = False,
    image: Annotated[str | None, typer.Option(metavar="NAME", help="With --no-run: this image.")] = None,
    python_env: Annotated[str | None, typer.Option(metavar="PATH", help="With --no-run: this environment.")] = None,
) -> None:
    """Run a command in a run's image, where a plain Client() connects to it.

    Example: ibstack exec -- python analysis.py
    """
    from ibstack.host.container.clients import client_variables
    from ibstack.host.container.mounts import check_sources
    from ibstack.host.container.roles import printable_command, role_command
    from ibstack.host.runs.kernels import is_kernel, run_alone, run_for_kernel, run_with_relay
    from ibstack.host.runs.lifecycle import select_run
    from ibstack.host.runs.owner_watch import keep_in_use
    from ibstack.host.settings import layers

    command, binds = command or ["bash", "--norc"], tuple(bind or ())
    if no_run:
        if run or print_only or install_kernel:
            raise InputError("--no-run does not go with --run, --print or --install-kernel.", "leave one out.")
        given = {"image": image, "python_env": python_env, "bind": binds}
        raise typer.Exit(run_alone(layers.load(given, origin="command line").spec, command))
    if image or python_env:
        raise InputError(
            "a run has its own image and environment.", "choose them at `ibstack submit`, or add --no-run."
        )
    check_sources(Spec(bind=binds), Path.cwd())
    if install_kernel:
        from ibstack.host.container.jupyter import install_kernel as install

        print(f"Wrote {install(run)}. In Jupyter, the kernel's name starts with ibstack.")
        return
    if is_kernel(command) and not print_only:
        if live := run_for_kernel(run):
            raise typer.Exit(run_with_relay(live, command, binds=binds))
        print_remark("There is no one live run to join, so this kernel starts with none.")
        raise typer.Exit(run_alone(layers.load({"bind": binds}, origin="command line").spec, command))
    directory = select_run(run)
    if print_only:
        print(shlex.join(printable_command(directory, "exec", "", *command, binds=binds)))
        return
    directory.raise_if_ended()
    if any(word.endswith(".py") for word in command):  # A shell that is left open must not hold the nodes.
        keep_in_use(directory, os.getpid())
    words = role_command(directory, "exec", "", *command, binds=binds)
    with client_variables(directory) as (variables, _):
        os.execve(words[0], words, variables)


@takes_settings(*RUN_KEYS, like=True)
def run(
    settings: Settings,
    context: typer.Context,
    script: Annotated[
        str | None,
        typer.Argument(
            help="A Python script, or an executable. With --like, by default that run's.", show_default=False
        ),
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.", show_default=False)] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach/--no-detach", help="Run the client as a Slurm job, and return.", show_default=False),
    ] = False,
    clients: Annotated[
        int, typer.Option(min=1, max=1000, help="Copies to run, up to 1,000; see IBSTACK_CLIENT_INDEX.")
    ] = 1,
    retries: Annotated[
        int,
        typer.Option(
            min=0, max=1000, metavar="N", help="Start again this often after a lost scheduler or the time limit."
        ),
    ] = 0,
) -> None:
    """Submit, run a script as the client, and stop. Exits with the script's status.

    Example: ibstack run --workers 500 analysis.py --year 2025
    """
    from ibstack.core.backends.selection import backend_of
    from ibstack.host.runs.retries import begin, check
    from ibstack.host.runs.scripts import Script

    if script is None:
        sources = {name: context.get_parameter_source(name) for name in ("detach", "clients", "retries")}
        given = {name: context.params[name] for name, source in sources.items() if source and source.name != "DEFAULT"}
        wanted = replace(_earlier_script(context.params["like"]), retry=0, **given)
    else:
        wanted = Script(script, tuple(arguments or ()), clients, detach, retries)
    if not settings.spec.python_env and any(word.partition("=")[0] == "--python-env" for word in wanted.arguments):
        print_remark(f"Note: --python-env goes to {wanted.path}. ibstack's own options come before the script.")
    check(settings.spec, wanted)
    submission = wanted.submission(settings.spec)
    directory = runs.start(submission)
    begin(directory, submission, wanted)
    if not wanted.detach:
        raise typer.Exit(_see_through(directory, wanted))
    print(f"Submitted run {directory.name}. It ends with its client.")
    print(f"Read the output with `ibstack logs {directory.name} --role clients --follow`.")
    if note := backend_of(directory.record, directory.path, "clients").detach_note:
        print_remark(f"Note: {note}")


def _earlier_script(like: str | None) -> Script:
    """Also enters the folder from which its paths were named."""
    from ibstack.core.run.directory import find_run
    from ibstack.host.runs.scripts import script_of

    if not like:
        raise InputError("run needs a script.", "write `ibstack run analysis.py`, or repeat a run with --like RUN.")
    earlier = find_run(like)
    if not (script := script_of(earlier)):
        raise InputError(f"run {earlier.name} has no script on record.", "name the script after the options.")
    os.chdir(earlier.record.workdir)
    print_remark(f"Running {shlex.join([script.path, *script.arguments])} in {earlier.record.workdir}.")
    return script


def _see_through(directory: RunDirectory, script: Script) -> int:
    """Runs the script on this host, in each attempt. Returns its last status."""
    from ibstack.host.interrupts import Signalled, signals_as_interrupts
    from ibstack.host.report.figures import report_of
    from ibstack.host.report.text_report import summary
    from ibstack.host.runs import lifecycle, retries

    try:
        with signals_as_interrupts():
            while (status := _attempt(directory, script)) and (again := retries.next_attempt(directory, print_remark)):
                submission, script = again
                directory = runs.start(submission)
                retries.begin(directory, submission, script)
    except Signalled as interruption:
        status = interruption.exit_status
    finally:
        retries.call_off(directory)
        lifecycle.stop(directory)
    with suppress(IbstackError, OSError):  # The script's status matters more.
        print_remark(summary(report_of(directory, [])))
    return status


def _attempt(directory: RunDirectory, script: Script) -> int:
    from ibstack.core.run.files import clients_ending
    from ibstack.host.container.clients import run_clients
    from ibstack.host.runs import retries
    from ibstack.host.runs.owner_watch import end_with_owner, watch_owner

    watch_owner(directory, os.getpid())
    print_remark(f"Submitted run {directory.name}.")
    try:
        print_remark(runs.readiness_summary(directory, runs.await_workers(directory)))
    except IbstackError as error:
        if not retries.is_due(directory):
            raise
        return error.exit_status
    may_retry = script.retry < script.retries
    look = retries.ScriptWatch(directory).look if may_retry else lambda: None
    statuses = run_clients(directory, script.command, script.clients, partial(end_with_owner, directory), look)
    status = next(filter(None, statuses), 0)
    if status and may_retry:
        retries.await_verdict(directory)
    if status and (ending := directory.ending()) and not retries.is_due(directory):
        print_remark(f"Error: {directory.error_for(ending)}")
    directory.end(clients_ending(statuses))
    return status
