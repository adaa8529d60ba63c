"""Publishing and signing: both check an image, and then put a copy in place in one step."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.files import temporary_sibling
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images import integrity, lookup
from ibstack.host.images.signing import write_signed_copy
from ibstack.host.images.store import Name, Store, readers


def publish(image: Path, store: Store, name: Name, group: str | None, key: Path | None) -> Path:
    with _checked_copy(image, key) as source:
        return store.add(source, name, public=not group, group=group)


def sign(reference: str, stores: Sequence[Store], key: Path) -> Path:
    """A signature changes the file, so in a store the name moves to a new image."""
    store, found = lookup.locate(reference, stores)
    image = lookup.read_image(found, may_be_foreign=True).path
    if integrity.named_hash(image):
        if not store or lookup.is_hash(reference):
            raise InputError(f"{reference} is in a store, where images never change.", "give its name, and --store.")
        status = image.stat()
        group = str(status.st_gid) if readers(status).startswith("group") else None
        with _checked_copy(image, key) as signed:
            return store.add(signed, Name.parse(reference), public=readers(status) == "everyone", group=group)
    with _checked_copy(image, key) as signed, temporary_sibling(image) as partial:
        shutil.move(signed, partial)
        os.chown(partial, -1, image.stat().st_gid)
        shutil.copymode(image, partial)
        partial.replace(image)
    return image


def closed_folder(store: Store, group: str | None) -> Path | None:
    """A folder on the way to the images that their readers may not enter."""
    bits = stat.S_IXOTH | (stat.S_IXGRP if group else 0)
    return next(
        (folder for folder in (store.by_hash, *store.by_hash.parents) if not folder.stat().st_mode & bits), None
    )


@contextmanager
def _checked_copy(image: Path, key: Path | None) -> Iterator[Path]:
    if image.is_dir():
        raise InputError(f"{image} is a sandbox folder.", "pack it first: `apptainer build FILE.sif FOLDER`.")
    integrity.verify(image)
    if not key:
        yield image
        return
    with tempfile.TemporaryDirectory(prefix="ibstack-", dir=os.environ.get("APPTAINER_TMPDIR")) as folder:
        write_signed_copy(image, Path(folder, "signed.sif"), key, Apptainer.find())
        yield Path(folder, "signed.sif")
