"""init, config and trust."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.options import RUN_KEYS, JsonFlag, takes_settings
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import InputError
from ibstack.core.settings.schema import value_of
from ibstack.core.settings.spec import KEYS

if TYPE_CHECKING:
    from ibstack.host.settings.layers import Settings


@takes_settings(*RUN_KEYS, like=True)
def config(
    settings: Settings,
    every: Annotated[bool, typer.Option("--all", help="Also list the keys that have no value.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each setting and where it came from.

    Example: ibstack config --profile gpu
    """
    if as_json:
        print_json(settings.spec)
        return
    rows = [("KEY", "VALUE", "FROM")]
    for path, key in KEYS.items():
        value = value_of(settings.spec, path)
        routine = "." in path or not (value or key.unset)
        if every or path in settings.origins or not routine:
            shown = f"({key.unset or 'unset'})" if value is None else key.kind.show(value)
            rows.append((path, shown, settings.origins.get(path, "default")))
    print(table(rows))


def trust(
    folder: Annotated[
        Path, typer.Argument(help="The folder, with all that is in it. Default: this one.", show_default=False)
    ] = Path("."),
    remove: Annotated[bool, typer.Option("--remove", help="Stop trusting it.")] = False,
    show: Annotated[bool, typer.Option("--list", help="Print the folders that you trust.")] = False,
) -> None:
    """Let other accounts' settings, modules and runs in a folder run as you, as in a group's project.

    Example: ibstack trust /project/ocean
    """
    from ibstack.core.ownership import set_trusted_folders, trusted_folders

    known, chosen = trusted_folders(), str(folder.resolve())
    if show:
        print("\n".join(known) or "You trust no folder.")
    elif remove:
        if chosen not in known:
            raise InputError(f"{chosen} is not among your trusted folders.", "`ibstack trust --list` prints them.")
        set_trusted_folders(tuple(name for name in known if name != chosen))
        print(f"You no longer trust {chosen}.")
    elif not folder.is_dir():
        raise InputError(f"{folder} is not a folder.", "name the folder that holds the files to trust.")
    else:
        set_trusted_folders(tuple(dict.fromkeys([*known, chosen])))
        print(f"You trust {chosen}. Whoever can write there can now run commands as you.")


def init(
    from_jobqueue: Annotated[Path | None, typer.Option(metavar="FILE", help="Convert this jobqueue.yaml.")] = None,
    section: Annotated[str | None, typer.Option(metavar="NAME", help="Its section, if it has several.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing ibstack.yaml.")] = False,
) -> None:
    """Write ./ibstack.yaml from what the cluster reports, or from a dask-jobqueue file.

    Example: ibstack init --from-jobqueue ~/.config/dask/jobqueue.yaml
    """
    from ibstack.core.files import write_text
    from ibstack.host.settings.jobqueue import convert_file
    from ibstack.host.settings.layers import PROJECT_FILE
    from ibstack.host.settings.starter_file import starter_file

    if PROJECT_FILE.exists() and not force:
        raise InputError(f"{PROJECT_FILE} exists already.", "edit it, or replace it with --force.")
    text, remarks = convert_file(from_jobqueue, section) if from_jobqueue else starter_file()
    write_text(PROJECT_FILE, text, mode=0o644)
    print(f"Wrote {PROJECT_FILE}. `ibstack submit --dry-run` shows what it asks for.", flush=True)
    for remark in remarks:
        print_remark(remark)
