"""exec and run."""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli import runs
from ibstack.cli.options import RUN_KEYS, RunOption, takes_settings
from ibstack.cli.output import print_remark

if TYPE_CHECKING:
    from ibstack.host.settings.layers import Settings


def execute(
    command: Annotated[list[str] | None, typer.Argument(help="Default: bash.", show_default=False)] = None,
    run: RunOption = None,
    print_only: Annotated[bool, typer.Option("--print", help="Print the apptainer command.")] = False,
    install_kernel: Annotated[
        bool, typer.Option("--install-kernel", help="Offer this to Jupyter as a kernel.")
    ] = False,
) -> None:
    """Run a command in a run's image, where a plain Client() connects to it.

    Example: ibstack exec -- python analysis.py
    """
    from ibstack.host.container.clients import client_command, client_environment
    from ibstack.host.runs.lifecycle import select_run

    if install_kernel:
        from ibstack.host.container.jupyter import install_kernel as install

        print(f"Wrote {install(run)}. In Jupyter, the kernel's name starts with ibstack.")
        return
    directory = select_run(run)
    words = client_command(directory, command or ["bash", "--norc"])
    if print_only:
        print(shlex.join(words))
        return
    directory.raise_if_ended()
    os.execve(words[0], words, client_environment())


@takes_settings(*RUN_KEYS)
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
    from ibstack.core.run.files import clients_ending
    from ibstack.host.container.clients import run_clients, script_command
    from ibstack.host.interrupts import Signalled, signals_as_interrupts
    from ibstack.host.runs import lifecycle
    from ibstack.host.runs.preparation import prepare

    command = script_command(script, arguments or ())
    submission = prepare(settings.spec, client=command, clients=clients if detach else 0)
    if detach:
        directory = runs.start(submission)
        print(f"Submitted run {directory.name}. It ends with its client.")
        print(f"Read the output with `ibstack logs {directory.name} --role clients --follow`.")
        return
    directory = runs.start(submission)
    try:
        with signals_as_interrupts():
            print_remark(f"Submitted run {directory.name}.")
            print_remark(runs.readiness_summary(directory, runs.await_workers(directory)))
            statuses = run_clients(directory, command, clients)
        status = next(filter(None, statuses), 0)
        if status and (ending := directory.ending()):
            print_remark(f"Error: {directory.error_for(ending)}")
        directory.end(clients_ending(statuses))
    except Signalled as interruption:
        status = interruption.exit_status
    finally:
        lifecycle.stop(directory)
    raise typer.Exit(status)
