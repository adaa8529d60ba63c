"""A copy of UCX and its verbs libraries that works anywhere, for a run whose Python and nodes may have none."""

import hashlib
import io
import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ibstack.core.errors import IbstackError
from ibstack.core.files import ibstack_home
from ibstack.core.libraries import IMAGE_PREFIX
from ibstack.core.settings.spec import Spec
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images import lookup
from ibstack.host.images.integrity import stamp_of
from ibstack.host.images.signing import trusted_image
from ibstack.host.images.store import Image
from ibstack.host.settings import layers

# In conda-forge's build these need only each other and glibc. Some providers are links to a library beside them.
_ARCHIVE = """
    cd "$1" && exec tar -cf - etc/libibverbs.d lib/libibverbs lib/libibverbs.so.* lib/librdmacm.so.* \
        lib/libnl-3.so.* lib/libnl-route-3.so.* lib/libuc[mpst].so* lib/ucx/libuc[mst]_* \
        $(for link in lib/libibverbs/*; do name=$(readlink "$link") && name=${name##*/} && echo lib/${name%%.*}.so.*; done)
"""


def spare_ucx(spec: Spec, preferred_image: str = "") -> str:
    """The prefix of the copy, which is made once. Nothing if no ibstack image or conda environment has one to give."""
    for name in dict.fromkeys(filter(None, [preferred_image, _usual_image(), "default", "cuda"])):
        with suppress(IbstackError, OSError, subprocess.SubprocessError):
            image = lookup.resolve(name, lookup.search_path(spec))
            # A vendor's stack is spread over the image's system, and needs that system.
            if image.manifest.verbs_stack == "rdma-core" and image.manifest.architecture == os.uname().machine:
                return str(_from_image(image, spec))
    own = Path(sys.base_prefix)
    if not spec.trusted_keys and (record := next(own.glob("conda-meta/ucx-[0-9]*.json"), None)):
        with suppress(OSError, subprocess.SubprocessError):
            folder = _folder_for(record)
            return str(folder if folder.exists() else _copy_stack([], own, folder))
    return ""


def _usual_image() -> str:
    """The image that the settings files name, even if this run has overridden it."""
    with suppress(IbstackError):
        return layers.load().spec.image
    return ""


def _folder_for(source: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(f"{source} {stamp_of(source)} {ibstack_home()}")).hexdigest()
    return ibstack_home() / "cache" / f"ucx-{digest[:16]}"


def _from_image(image: Image, spec: Spec) -> Path:
    folder = _folder_for(image.path)
    if spec.trusted_keys or not folder.exists():
        trusted_image(replace(spec, image=str(image.path)), Apptainer.find())
    if folder.exists():
        return folder
    return _copy_stack([*Apptainer.find().exec_command(contain=True), str(image.path)], IMAGE_PREFIX, folder)


def _copy_stack(container: Sequence[str], prefix: Path, folder: Path) -> Path:
    command = [*container, "/bin/sh", "-c", _ARCHIVE, "sh", str(prefix)]
    archive = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=300).stdout
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ucx-", dir=folder.parent) as partial:
        whole = Path(partial, "whole")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for member in files:
                (target := whole / member.name).parent.mkdir(parents=True, exist_ok=True)
                if member.issym():
                    target.symlink_to(member.linkname)
                elif content := files.extractfile(member):
                    target.write_bytes(relocated(content.read(), prefix, folder))
        whole.chmod(0o700)
        try:
            whole.rename(folder)
        except OSError:
            if not folder.exists():  # Else another command was quicker.
                raise
    return folder


def relocated(library: bytes, old: Path, new: Path) -> bytes:
    """libibverbs has the folder of its providers built in. Conda has left NULs after each such text, as room for this."""

    def moved(match: re.Match[bytes]) -> bytes:
        text = bytes(new) + match[1]
        if len(text) >= len(match[0]):
            raise OSError(f"the path {new} is too long to be written into a library")
        return text.ljust(len(match[0]), b"\0")

    return re.sub(re.escape(bytes(old)) + rb"(/(?:lib|etc)/(?:libibverbs|ucx)[^\0]*)\0+", moved, library)
