"""build."""

from __future__ import annotations

import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import typer.core

from ibstack.cli.options import takes_settings
from ibstack.cli.output import print_remark
from ibstack.core.settings.spec import KEYS
from ibstack.core.units import format_duration, format_size

if TYPE_CHECKING:
    from ibstack.host.images.store import Image
    from ibstack.host.settings.layers import Settings


class BuildCommand(typer.core.TyperCommand):
    """Lets --cuda stand alone, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from ibstack.host.images.flavours import DEFAULT_CUDA

        following = [*args[1:], "-"]
        bare = [word == "--cuda" and after.startswith("-") for word, after in zip(args, following, strict=False)]
        words = [f"--cuda={DEFAULT_CUDA}" if is_bare else word for word, is_bare in zip(args, bare, strict=True)]
        return super().parse_args(ctx, words)


@takes_settings(*(key for key in KEYS if key.startswith("build.")))
def build(
    settings: Settings,
    name: Annotated[
        str | None, typer.Option(metavar="NAME[:TAG]", help="Its name in your store.  [default: default, or cuda]")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write this file, and leave the store alone.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build even if nothing has changed.")] = False,
    show: Annotated[bool, typer.Option("--print", help="Show the definition file, and build nothing.")] = False,
) -> None:
    """Build an image with Dask and a UCX that has verbs, or add packages to one.

    Example: ibstack build --from default --pip xarray
    """
    from ibstack.host.images import build as building
    from ibstack.host.images import lookup
    from ibstack.host.images.store import Name
    from ibstack.host.interrupts import signals_as_interrupts

    if show:
        print(building.definition(settings.spec), end="")
        return
    start = time.monotonic()

    def progress(step: str) -> None:
        print_remark(f"[{time.monotonic() - start:4.0f} s] {step}")

    with signals_as_interrupts():
        built = building.build(settings.spec, None if name is None else Name.new(name), output, force, progress)
    manifest = built.image.manifest
    versions = "Python {python}, Dask {dask}, UCX {ucx}".format(**manifest.versions)
    outcome = f"Built in {format_duration(time.monotonic() - start)}" if built.changed else "Up to date"
    print_remark(f"{outcome}: {built.name or output}, {format_size(built.image.path.stat().st_size)}, {versions}.")
    for protocol, reason in manifest.unavailable_protocols.items():
        print_remark(f"It cannot run protocol {protocol}: {reason}.")
    if built.replaced and not settings.spec.build.from_:
        _name_dropped(built.replaced, manifest.additions, in_store=not output)
    usual = lookup.try_resolve(settings.spec.image, lookup.search_path(settings.spec))
    if manifest.flavour == "cpu" and (not usual or usual.path != built.image.path):
        print_remark(f"Run it with `ibstack submit --image {built.name or built.image.path}`.")
    print(built.image.path)


def _name_dropped(old: Image, kept: tuple[str, ...], *, in_store: bool) -> None:
    """A build without --from starts from the plain image."""
    dropped = [addition.split(" ", 1) for addition in old.manifest.additions if addition not in kept]
    if dropped:
        # The manifest has no paths, so files and folders are kept by building on the old image.
        by_name = not in_store or all(kind in ("pip", "conda", "apt", "dask") for kind, _ in dropped)
        flags = [word for kind, what in dropped for word in (f"--{kind}", what)]
        command = shlex.join(
            ["ibstack", *sys.argv[1:], *(flags if by_name else ["--from", f"sha256:{old.path.stem[:12]}"])]
        )
        print_remark(
            f"Dropped from the image before: {', '.join(map(' '.join, dropped))}. To keep that, run `{command}`."
        )
