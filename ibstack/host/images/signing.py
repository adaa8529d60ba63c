"""Signatures made and checked with PEM keys, offline."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.settings.spec import Spec
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images import integrity, lookup
from ibstack.host.images.pulling import pull
from ibstack.host.images.sif import Sif
from ibstack.host.images.store import Image


def _require_pem_support(apptainer: Apptainer) -> None:
    if not apptainer.at_least(apptainer=(1, 2), singularity=(3, 11)):
        raise InputError(
            f"{apptainer} cannot sign or verify with PEM keys.", "use Apptainer 1.2 or SingularityCE 3.11, or later."
        )


def _read_key(name: str | Path, kind: str) -> tuple[Path, bytes]:
    path = Path(name).expanduser().absolute()
    hint = (
        "make a pair: `openssl genpkey -algorithm ed25519 -out key.pem; openssl pkey -in key.pem -pubout -out pub.pem`."
    )
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}.", hint) from error
    if f"{kind.upper()} KEY-----".encode() not in text:
        raise InputError(f"{path} is not a {kind} key in PEM form.", hint)
    return path, text


def write_signed_copy(image: Path, copy: Path, key: Path, apptainer: Apptainer) -> None:
    _require_pem_support(apptainer)
    key, _ = _read_key(key, "private")
    shutil.copyfile(image, copy)
    # Apptainer's check of one key fails on a signature by another.
    for signature in reversed(Sif.open(copy).signatures):
        apptainer.run("sif", "del", str(signature.id), copy)
    apptainer.run("sign", "--key", key, copy, may_ask=True)


def check_signature(image: Path, keys: Sequence[str | Path], apptainer: Apptainer, *, afresh: bool = False) -> None:
    """Raises unless one of the keys signed the image as it is now."""
    _require_pem_support(apptainer)
    loaded = dict(_read_key(key, "public") for key in keys)
    hint = "use an image that your site has published, or have this one signed with `ibstack images sign`."
    if image.is_dir() or not Sif.open(image).signatures:
        raise InputError(f"the image {image} is not signed, and a signature is required.", hint)

    def verify() -> None:
        said = ""
        for key in loaded:
            try:
                apptainer.run("verify", "--key", key, image)
                return
            except IbstackError as error:
                said = error.excerpt
        trusted = ", ".join(map(str, loaded))
        raise InputError(f"the image {image} has no valid signature by {trusted}.", hint, excerpt=said)

    if afresh:
        verify()
    else:
        integrity.once(image, "signed by " + hashlib.sha256(b"\0".join(loaded.values())).hexdigest(), verify)


def signed_hash(image: Path, spec: Spec, apptainer: Apptainer) -> str:
    """Of the very bytes that have the signature. Each node compares its copy with this."""
    before = image.stat()
    digest = integrity.file_hash(image)
    check_signature(image, spec.trusted_keys, apptainer)
    if (after := image.stat()).st_ino != before.st_ino or after.st_ctime_ns != before.st_ctime_ns:
        raise InputError(f"the image {image} changed while its signature was checked.", "submit again.")
    return digest


def trusted_image(spec: Spec, apptainer: Apptainer) -> Image:
    """The one that the settings name, if it is intact and has the signature that they ask for."""
    if spec.trusted_keys and spec.image.startswith("docker://"):
        hint = "fetch it with `apptainer pull`, and have the file signed with `ibstack images sign`."
        raise InputError(f"the image {spec.image} is not signed, and a signature is required.", hint)
    reference = str(pull(spec.image, apptainer)) if lookup.is_address(spec.image) else spec.image
    image = lookup.resolve(reference, lookup.search_path(spec), may_be_foreign=True)
    if image.path.is_file():
        integrity.check(image.path)
    if spec.trusted_keys:
        check_signature(image.path, spec.trusted_keys, apptainer)
    return image
