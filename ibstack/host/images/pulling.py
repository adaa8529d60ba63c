"""Fetches an image from a registry into the user's store, so that all nodes run one file and none needs the network."""

import hashlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import ibstack_home, read_line, write_text
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images.integrity import file_hash
from ibstack.host.images.store import Store


def pull(address: str, apptainer: Apptainer) -> Path:
    """A tag may have moved, so Apptainer is asked each time. Its own cache spares the download."""
    store = Store.own()
    memo = ibstack_home() / "cache/pulled" / hashlib.sha256(address.encode()).hexdigest()[:32]
    earlier = store.by_hash / f"{read_line(memo)}.sif"
    if earlier.exists() and "@sha256:" in address:
        return earlier
    if not earlier.exists():
        print(f"Pulling {address}.", file=sys.stderr, flush=True)
    memo.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".pull-", dir=memo.parent) as folder:
        file = Path(folder, "image.sif")
        try:
            apptainer.run("pull", file, address)
        except IbstackError as error:
            hint = "check the address. For a private one, run `apptainer registry login` first."
            if earlier.exists():
                hint = f"to run what it was last time, give --image sha256:{earlier.stem[:12]}."
            raise InputError(f"cannot pull {address}.", hint, excerpt=error.excerpt) from error
        image = store.by_hash / f"{file_hash(file)}.sif"
        if not image.exists():
            store.add(file, None)
    write_text(memo, image.stem)
    return image
