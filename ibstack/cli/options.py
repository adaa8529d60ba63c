"""Options that several subcommands share. The settings flags are made from the spec, so keys and flags cannot drift."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ibstack.core.errors import InputError
from ibstack.core.settings.schema import Key
from ibstack.core.settings.spec import KEYS, PLAIN_SLURM_KEYS
from ibstack.core.settings.value_types import Text

if TYPE_CHECKING:
    from ibstack.host.settings.layers import Settings

RUN_KEYS = [key for key in KEYS if "." not in key] + [f"slurm.{key}" for key in PLAIN_SLURM_KEYS]


def _run_names(incomplete: str) -> list[str]:
    from ibstack.core.run.directory import all_runs

    return [run.name for run in all_runs() if run.name.startswith(incomplete)]


def _profiles() -> list[str]:
    from ibstack.host.settings.layers import profile_names

    try:
        return profile_names()
    except InputError:
        return []


_RUN_HELP = "A run's name or directory. Default: IBSTACK_RUN, else the only live run, else the latest."
RunArgument = Annotated[str | None, typer.Argument(help=_RUN_HELP, autocompletion=_run_names, show_default=False)]
RunOption = Annotated[str | None, typer.Option("--run", help=_RUN_HELP, autocompletion=_run_names, metavar="NAME")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _parameter(name: str, annotation: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[annotation, option]
    )


def _flag_for(key: Key) -> inspect.Parameter:
    flag = key.path.rpartition(".")[2].replace("_", "-")
    name, kind = f"key_{key.path.replace('.', '_')}", key.kind.name
    default = key.unset or (key.kind.show(key.default) if key.default else "")
    help = key.help + (f"  [default: {default}]" if default else "")
    if kind == "true | false":
        return _parameter(name, bool | None, typer.Option(f"--{flag}/--no-{flag}", help=help, show_default=False))
    choices = kind.split(" | ") if " | " in kind else None
    option = typer.Option(
        f"--{flag}",
        help=help,
        metavar={"mapping": "NAME=VALUE", "list": "TEXT"}.get(kind, kind.replace(" ", "") if choices else kind.upper()),
        autocompletion=(lambda: choices) if choices else None,
    )
    return _parameter(name, list[str] | None if kind in ("list", "mapping") else str | None, option)


def takes_settings(*paths: str, like: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a subcommand a flag for each of these keys, and --config, --profile and --set. The subcommand gets `settings`."""
    flags = {path: _flag_for(KEYS[path]) for path in paths}
    general = [
        _parameter(
            "config_file", Path | None, typer.Option("--config", help="Settings file, in place of ./ibstack.yaml.")
        ),
        _parameter(
            "profile",
            str | None,
            typer.Option(
                "--profile", metavar="NAME", help="A profile of the settings files.", autocompletion=_profiles
            ),
        ),
        _parameter(
            "assignments",
            list[str] | None,
            typer.Option(
                "--set",
                metavar="KEY=VALUE",
                help="Any setting, such as scheduler.memory=16GB.",
                autocompletion=lambda: [f"{key}=" for key in KEYS],
            ),
        ),
    ]
    if like:
        help = "Take that run's settings and image, in place of the settings files."
        general.append(
            _parameter("like", str | None, typer.Option("--like", metavar="RUN", help=help, autocompletion=_run_names))
        )

    def decorate(subcommand: Callable[..., None]) -> Callable[..., None]:
        @wraps(subcommand)
        def with_settings(
            config_file: Path | None,
            profile: str | None,
            assignments: list[str] | None,
            like: str | None = None,
            **given: Any,
        ) -> None:
            values = {path: given.pop(flag.name) for path, flag in flags.items()}
            subcommand(settings=_load(values, assignments or [], config_file, profile, like), **given)

        written = subcommand.__annotations__.pop("settings")  # its class is imported late
        own = [p for p in inspect.signature(subcommand, eval_str=True).parameters.values() if p.name != "settings"]
        subcommand.__annotations__["settings"] = written
        parameters = [*own, *flags.values(), *general]
        with_settings.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_settings

    return decorate


def _load(
    values: dict[str, Any], assignments: list[str], file: Path | None, profile: str | None, like: str | None
) -> Settings:
    from ibstack.host.settings import layers

    overrides = {path: value for path, value in values.items() if value is not None and value != []}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value.", "write --set KEY=VALUE.")
        path = layers.normal(key)
        if path in KEYS and KEYS[path].kind.name in ("list", "mapping"):
            overrides[path] = [*overrides.get(path, ()), value]
        elif key in overrides:
            raise InputError(f"command line: {key} is set twice.", "keep one of the two.")
        else:
            overrides[key] = Text(value)
    if like is None:
        return layers.load(overrides, file, profile, origin="command line")
    if file or not like:
        raise InputError("--like needs a run's name, and takes the place of --config.", "give only one of the two.")
    from ibstack.host.runs.like_run import settings_of

    earlier = settings_of(like, needs_image="image" not in overrides)
    return layers.load(overrides, None, profile, origin="command line", like=earlier)
