"""What an image says about itself, in a label and in /opt/ibstack/manifest.json."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field

from ibstack.core.libraries import IMAGE_PREFIX
from ibstack.core.records import decode, encode, read_record

MANIFEST_FORMAT = 1
MANIFEST_LABEL = "org.ibstack.manifest"
IMAGE_PYTHON = str(IMAGE_PREFIX / "bin/python")
MANIFEST_FILE = IMAGE_PREFIX / "manifest.json"
FOREIGN = "foreign"
"""The flavour of an image that ibstack did not build, and that so has no manifest of its own."""


@dataclass(frozen=True)
class Manifest:
    format: int = MANIFEST_FORMAT
    flavour: str = "cpu"
    architecture: str = ""
    recipe: str = ""
    """Hash of everything that the build was given."""
    parent: str = ""
    """The recipe of the image that this one extends."""
    additions: tuple[str, ...] = ()
    """What was asked for on top of the locks, such as "pip xarray"."""
    run_formats: tuple[int, ...] = ()
    """Those that it can serve with no runtime from the run. With the stub there are none."""
    versions: dict[str, str] = field(default_factory=dict)
    verbs_stack: str = "rdma-core"
    transports: tuple[str, ...] = ()
    """UCX's modules."""
    unavailable_protocols: dict[str, str] = field(default_factory=dict)
    """Protocols that this image cannot run, with the reason."""
    gpu_options: tuple[str, ...] = ()
    """What its dask-cuda accepts."""
    packages: dict[str, dict[str, str]] = field(default_factory=dict)
    """Name and version, under apt, conda, pip and, with a vendor's stack, ofed."""

    @property
    def is_foreign(self) -> bool:
        return self.flavour == FOREIGN

    def to_label(self) -> str:
        # Label values pass through a shell and a line parser.
        return base64.b64encode(zlib.compress(json.dumps(encode(self)).encode())).decode()

    @classmethod
    def from_label(cls, label: str) -> Manifest:
        return decode(cls, json.loads(zlib.decompress(base64.b64decode(label))))


@dataclass(frozen=True)
class BuildNote:
    """What `ibstack build` tells the build for the manifest. A build by hand has none."""

    recipe: str = ""
    parent: str = ""
    additions: tuple[str, ...] = ()


def is_in_image() -> bool:
    return MANIFEST_FILE.exists()


def own_manifest() -> Manifest:
    """Of the image that this process runs in. Outside one, the defaults."""
    return read_record(MANIFEST_FILE, Manifest) or Manifest()
