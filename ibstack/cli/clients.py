"""exec and run."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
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
    words = role_command(directory, "exec", "", *command, binds=binds)
    with client_variables(directory) as (variables, _):
        os.execve(words[0], words, variables)


@takes_settings(*RUN_KEYS, like=True)
def run(
    settings: Settings,
    script: Annotated[str, typer.Argument(help="A Python script, or an executable.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.", show_default=False)] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Run the client as a Slurm job, and return.")] = False,
    clients: Annotated[
        int, typer.Option(min=1, max=1000, help="Copies to run, up to 1,000; see IBSTACK_CLIENT_INDEX.")
    ] = 1,
) -> None:
    """Submit, run a script as the client, and stop. Exits with the script's status.

    Example: ibstack run --workers 500 analysis.py --year 2025
    """
    from ibstack.core.backends.choice import backend_of
    from ibstack.core.run.files import clients_ending
    from ibstack.host.container.clients import run_clients, script_command
    from ibstack.host.interrupts import Signalled, signals_as_interrupts
    from ibstack.host.report.figures import report_of
    from ibstack.host.report.words import summary
    from ibstack.host.runs import lifecycle
    from ibstack.host.runs.owner_watch import end_with_owner, watch_owner
    from ibstack.host.runs.preparation import prepare

    command = script_command(script, arguments or ())
    if not settings.spec.python_env and any(word.partition("=")[0] == "--python-env" for word in arguments or ()):
        print_remark(f"Note: --python-env goes to {script}. ibstack's own options come before the script.")
    submission = prepare(settings.spec, client=command, clients=clients if detach else 0)
    directory = runs.start(submission)
    if detach:
        print(f"Submitted run {directory.name}. It ends with its client.")
        print(f"Read the output with `ibstack logs {directory.name} --role clients --follow`.")
        if note := backend_of(directory.record, directory.path, "clients").detach_note:
            print_remark(f"Note: {note}")
        return

    try:
        with signals_as_interrupts():
            watch_owner(directory, os.getpid())
            print_remark(f"Submitted run {directory.name}.")
            print_remark(runs.readiness_summary(directory, runs.await_workers(directory)))
            statuses = run_clients(directory, command, clients, on_start=partial(end_with_owner, directory))
        status = next(filter(None, statuses), 0)
        if status and (ending := directory.ending()):
            print_remark(f"Error: {directory.error_for(ending)}")
        directory.end(clients_ending(statuses))
    except Signalled as interruption:
        status = interruption.exit_status
    finally:
        lifecycle.stop(directory)
    with suppress(IbstackError, OSError):  # The script's status matters more.
        print_remark(summary(report_of(directory, [])))
    raise typer.Exit(status)
