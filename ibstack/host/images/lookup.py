"""From a name, a hash or a path to an image."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ibstack.core.errors import InputError, suggest
from ibstack.core.files import read_json
from ibstack.core.manifest import FOREIGN, MANIFEST_FORMAT, MANIFEST_LABEL, Manifest
from ibstack.core.settings.spec import NO_IMAGE, Spec
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.environments.location import is_environment
from ibstack.host.images.sif import Damaged, Sif
from ibstack.host.images.store import Image, Name, Store, readers


def search_path(spec: Spec) -> list[Store]:
    folders = [*filter(None, os.environ.get("IBSTACK_IMAGES", "").split(":")), *spec.image_stores]
    return list(dict.fromkeys([Store.own(), *map(Store.at, folders)]))


def is_path(reference: str) -> bool:
    return "/" in reference or reference.endswith(".sif")


def is_address(reference: str) -> bool:
    return "://" in reference


def is_hash(reference: str) -> bool:
    return reference.startswith("sha256:")


def locate(reference: str, stores: Sequence[Store]) -> tuple[Store | None, Path]:
    """The first store that has it, and its path there. A name's path is its link."""
    if is_address(reference):
        raise InputError(f"{reference} is an address.", "fetch it with `apptainer pull`, and give the file.")
    if is_path(reference):
        path = Path(reference).expanduser().absolute()
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"there is no image {reference}.", "check the path, or run `ibstack build`.") from None
        return None, path
    if is_hash(reference) and not re.fullmatch(r"sha256:[0-9a-f]{6,64}", reference):
        raise InputError(f"{reference} is not a hash.", "give six or more of the digits that `ibstack images` shows.")
    known: list[str] = []
    closed: list[str] = []
    for store in stores:
        try:
            if is_hash(reference):
                found = [path for path in store.images() if path.name.startswith(reference[len("sha256:") :])]
            else:
                names = store.names()
                known += map(str, names)
                found = [store.link(name) for name in names if name == Name.parse(reference)]
        except PermissionError:
            closed.append(str(store.path))
            continue
        if len(found) > 1:
            raise InputError(f"{len(found)} images begin with {reference}.", "give more digits.")
        if found:
            return store, found[0]
    if reference == NO_IMAGE:
        raise InputError("`image: none` means that runs use no image.", "name one that `ibstack images` lists.")
    if is_environment(Path(reference)):
        read_image(Path(reference))
    if reference.lower() == NO_IMAGE:
        raise InputError(f"there is no image {reference}.", f"for a run with no image, write `{NO_IMAGE}`.")
    if os.path.lexists(reference):
        raise InputError(
            f"there is no image {reference}.", f"for the file or folder of that name, write ./{reference}."
        )
    hint = suggest(reference, dict.fromkeys(known), "images") if known else ""
    if closed:
        hint = f"you may not read the store {', '.join(closed)}: ask its owner."
    build = "ibstack build --cuda" if reference == "cuda" else "ibstack build"
    raise InputError(
        f"there is no image {reference}.",
        f"{hint} Build one with `{build}`, or name a store in IBSTACK_IMAGES."
        if hint
        else f"build one with `{build}`.",
    )


def read_image(path: Path, *, may_be_foreign: bool = False) -> Image:
    path = Path(os.path.realpath(path))
    if not os.path.lexists(path):
        raise InputError(f"the image {path} is gone or out of your reach.", "build or publish it again.")
    if not os.access(path, os.R_OK):
        raise InputError(f"only its {readers(path.stat())} may read the image {path}.", "ask whoever published it.")
    if is_environment(path):
        hint = f"run on it with `--python-env {path}`, or make an image of it with `ibstack build --from-env {path}`."
        raise InputError(f"{path} is a Python environment, not an image.", hint)
    labels = _sandbox_labels(path) if path.is_dir() else Sif.open(path).labels()
    label = (Apptainer.find().labels(path) if labels is None else labels).get(MANIFEST_LABEL)
    if not label and may_be_foreign:
        # Its Python is tried on this host before anything is queued.
        return Image(path, Manifest(flavour=FOREIGN, architecture=os.uname().machine, verbs_stack="its own"))
    if not label:
        raise InputError(f"{path} was not built by ibstack.", f"build on it: `ibstack build --base {path}`.")
    try:
        manifest = Manifest.from_label(label)
    except (ValueError, TypeError, zlib.error) as error:
        raise Damaged(path, "its manifest cannot be read") from error
    if manifest.format != MANIFEST_FORMAT:
        raise InputError(
            f"{path} has a manifest of format {manifest.format}, and this ibstack reads format {MANIFEST_FORMAT}.",
            "upgrade ibstack.",
        )
    return Image(path, manifest)


def _sandbox_labels(folder: Path) -> dict[str, str]:
    if not any(os.path.lexists(folder / name) for name in (".singularity.d", "bin")):
        raise InputError(f"{folder} is not a usable image.", "give a SIF file or a sandbox, or run `ibstack build`.")
    return read_json(folder / ".singularity.d/labels.json")


def resolve(reference: str, stores: Sequence[Store], *, may_be_foreign: bool = False) -> Image:
    return read_image(locate(reference, stores)[1], may_be_foreign=may_be_foreign)


def is_foreign(spec: Spec) -> bool:
    """Whether the settings name an image that ibstack did not build. It pulls nothing."""
    with suppress(InputError, OSError):
        return is_address(spec.image) or resolve(spec.image, search_path(spec), may_be_foreign=True).manifest.is_foreign
    return False


def try_resolve(reference: str, stores: Sequence[Store]) -> Image | None:
    with suppress(InputError, OSError):
        return resolve(reference, stores)
    return None
