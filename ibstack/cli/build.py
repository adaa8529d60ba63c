"""build."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import typer.core

from ibstack.cli.options import takes_settings
from ibstack.cli.output import complain
from ibstack.core.settings.kinds import NAME
from ibstack.core.units import format_duration, format_size
from ibstack.host.images.flavours import DEFAULT_CUDA

if TYPE_CHECKING:
    from ibstack.host.config import Settings


class BuildCommand(typer.core.TyperCommand):
    """Lets --cuda stand alone, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "-"]
        bare = [word == "--cuda" and after.startswith("-") for word, after in zip(args, following, strict=False)]
        words = [f"--cuda={DEFAULT_CUDA}" if is_bare else word for word, is_bare in zip(args, bare, strict=True)]
        return super().parse_args(ctx, words)


@takes_settings("build.base", "build.cuda", "build.rapids")
def build(
    settings: Settings,
    name: Annotated[str, typer.Option(help="Its name in your image store.  [default: default, or cuda]")] = "",
    output: Annotated[Path | None, typer.Option(help="Write this file, and leave the store alone.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Build even if nothing has changed.")] = False,
) -> None:
    """Build an image with Dask and a UCX that has verbs.

    Example: ibstack build
    """
    from ibstack.host.images.build import build as build_image

    start = time.monotonic()

    def progress(step: str) -> None:
        complain(f"[{time.monotonic() - start:4.0f} s] {step}")

    name = name or ("cuda" if settings.spec.build.cuda or settings.spec.build.rapids else "default")
    built = build_image(settings.spec, NAME.read(name), output, force, progress)
    size, versions = format_size(built.image.path.stat().st_size), built.image.manifest.versions
    outcome = f"Built in {format_duration(time.monotonic() - start)}" if built.changed else "Up to date"
    complain(f"{outcome}: {size}, Python {versions['python']}, Dask {versions['dask']}, UCX {versions['ucx']}.")
    print(built.image.path)
