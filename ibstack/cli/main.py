"""The `ibstack` command: its subcommands, and the one place where errors are printed."""

import os
import sys
from typing import Annotated

import typer

from ibstack._version import __version__
from ibstack.cli import build, clients, diagnose, images, observe, report, runs, settings
from ibstack.cli.help import GroupedHelp
from ibstack.cli.output import print_remark
from ibstack.core.errors import IbstackError

app = typer.Typer(
    help="Dask on Slurm over InfiniBand. Start with `ibstack build`, then `ibstack submit --workers 32 --wait`.",
    no_args_is_help=True,
    # Rich's help would take longer to import than everything else together.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# What follows the script or command belongs to it.
_PASS_THROUGH = {"allow_interspersed_args": False}

app.command()(settings.init)
app.command(cls=GroupedHelp)(settings.config)
app.command()(settings.trust)
app.command(cls=GroupedHelp)(diagnose.doctor)
app.command(cls=build.BuildCommand)(build.build)
app.add_typer(images.app, name="images")
app.command(cls=GroupedHelp)(runs.submit)
app.command()(observe.status)
app.command()(observe.logs)
app.command("exec", context_settings=_PASS_THROUGH)(clients.execute)
app.command(cls=GroupedHelp, context_settings=_PASS_THROUGH)(clients.run)
app.command()(runs.scale)
app.command()(observe.dashboard)
app.command()(diagnose.verify)
app.command()(runs.stop)
app.command()(report.report)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ibstack {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="ibstack")
    except (IbstackError, OSError) as error:
        if os.environ.get("IBSTACK_DEBUG"):
            raise
        if isinstance(error, OSError):
            where = f"{error.filename}: " if error.filename else ""
            error = IbstackError(
                f"{where}{error.strerror or error}.", "check the path, its permissions and your quota."
            )
        print_remark(f"Error: {error}")
        sys.exit(error.exit_status)
