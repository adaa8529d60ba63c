"""Frees the space of images that have lost their names."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import all_runs
from ibstack.core.units import format_duration
from ibstack.host.images.store import Store

SHARED_GRACE = 14 * 86400
# A publisher at work writes to its file all the time, and holds its hidden link for seconds.
_ABANDONED_AFTER = 3600


@dataclass(frozen=True)
class Verdict:
    path: Path
    size: int
    kept_because: str = ""


def default_grace(store: Store) -> int:
    return 0 if store == Store.own() else SHARED_GRACE


def prune(store: Store, grace: int, *, dry_run: bool = False, only: Path | None = None) -> Iterator[Verdict]:
    """Unnamed images, and what killed publishers left. `grace` is how long an image must have had no name."""
    if not only:
        yield from _sweep(store, dry_run)
    claimed, runs = store.claimed(), _own_live_runs()
    for image in store.images():
        if image in claimed or only not in (None, image):
            continue
        with suppress(FileNotFoundError):  # to another prune
            size, age = image.stat().st_size, time.time() - _unnamed_since(image)
            if image in runs:
                yield Verdict(image, size, f"your run {runs[image]} uses it")
            elif grace and age < grace:
                yield Verdict(image, size, f"it has had no name for less than {format_duration(grace)}")
            else:
                yield Verdict(image, size, "" if dry_run else _delete(store, image))


def _own_live_runs() -> dict[Path, str]:
    images = {}
    for run in all_runs():
        with suppress(IbstackError):
            if not run.end_file.exists():
                images[Path(run.record.image)] = run.name
    return images


def _unnamed_since(image: Path) -> float:
    return max(
        path.stat().st_mtime for path in (image, image.with_suffix(".released")) if path == image or path.exists()
    )


def _delete(store: Store, image: Path) -> str:
    """A publisher claims an image and then looks for it; this hides it and then looks for claims. One sees the other."""
    hidden = image.with_name(f".{image.name}.{time.time_ns()}.part")
    try:
        image.rename(hidden)
    except PermissionError:
        return "you may not remove it"
    wanted = True
    try:
        wanted = image in store.claimed()
    finally:
        if wanted:
            hidden.rename(image)
    if wanted:
        return "it has just been given a name"
    hidden.unlink()
    with suppress(OSError):
        image.with_suffix(".released").unlink()
    return ""


def _sweep(store: Store, dry_run: bool) -> Iterator[Verdict]:
    for path in [*store.path.glob(".*.sif.*.part"), *store.by_hash.glob(".*.part")]:
        with suppress(FileNotFoundError, PermissionError):
            status = path.lstat()
            # A prune that hid an old image a moment ago has changed only its ctime.
            touched = status.st_mtime if path.is_symlink() or path.name.startswith(".image.") else status.st_ctime
            if time.time() - touched < _ABANDONED_AFTER:
                yield Verdict(path, status.st_size, "a publish may still be writing it")
                continue
            if not dry_run:
                path.unlink()
            yield Verdict(path, status.st_size)
