"""Image stores: plain folders of images kept by hash, with names that point at them."""

from __future__ import annotations

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import ibstack_home, sibling, write_json
from ibstack.core.manifest import MANIFEST_LABEL, Manifest
from ibstack.core.settings.spec import Spec
from ibstack.host.apptainer import Apptainer

STORE_FORMAT = 1


@dataclass(frozen=True)
class Image:
    path: Path
    manifest: Manifest


def user_store() -> Path:
    return ibstack_home() / "images"


def add(store: Path, file: Path, name: str) -> None:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    target = store / "sha256" / f"{digest.hexdigest()}.sif"
    target.parent.mkdir(parents=True, exist_ok=True)
    write_json(store / "store.json", {"format": STORE_FORMAT}, mode=0o644)
    with sibling(target) as partial:
        shutil.move(file, partial)
        partial.replace(target)
    with sibling(store / f"{name}.sif") as link:
        link.symlink_to(target.relative_to(store))
        link.replace(store / f"{name}.sif")


def resolve(reference: str, spec: Spec, apptainer: Apptainer) -> Image:
    """The image of this name or path, by a path that a later publish leaves alone."""
    if "/" in reference or reference.endswith(".sif"):
        candidates = [Path(reference).expanduser()]
    else:
        stores = [
            user_store(),
            *filter(None, os.environ.get("IBSTACK_IMAGES", "").split(":")),
            *spec.image_stores,
        ]
        candidates = [Path(str(store), f"{reference}.sif") for store in stores]
    path = next((path.resolve() for path in candidates if path.exists()), None)
    if not path:
        raise InputError(f"there is no image {reference}.", "build one with `ibstack build`.")
    label = apptainer.labels(path).get(MANIFEST_LABEL)
    if not label:
        raise InputError(f"{path} was not built by ibstack.", f"build on it: `ibstack build --base {path}`.")
    return Image(path, Manifest.from_label(label))


def try_resolve(reference: str, spec: Spec, apptainer: Apptainer) -> Image | None:
    try:
        return resolve(reference, spec, apptainer)
    except IbstackError:
        return None
