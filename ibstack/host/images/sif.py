"""Reads a SIF file's table of contents, which takes a few kilobytes however large the image is."""

from __future__ import annotations

import json
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError

CHECKSUM_NAME = "org.ibstack.sha256"
_MAGIC = b"SIF_MAGIC"
# After the launch line: magic; version, architecture, id, times and free descriptors; where the descriptors are.
_HEADER = struct.Struct("<32x9s47xqq24x")
# Type, in use, id; group and link; offset, size; padded size, times and owner; name; extra.
_DESCRIPTOR = struct.Struct("<i?I8xqq40x128s384x")
_PARTITION, _SIGNATURE, _JSON = 0x4004, 0x4005, 0x4006


class Damaged(InputError):
    def __init__(self, path: Path, reason: str):
        super().__init__(f"the image {path} is damaged: {reason}.", "build, copy or publish it again.")


@dataclass(frozen=True)
class Part:
    id: int
    kind: int
    name: str
    offset: int
    size: int


@dataclass(frozen=True)
class Sif:
    path: Path
    parts: tuple[Part, ...]

    @classmethod
    def open(cls, path: Path) -> Sif:
        with path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            magic, count, start = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
            if magic != _MAGIC:
                raise InputError(f"{path} is damaged, or not an image file.", "build one with `ibstack build`.")
            if not (0 < count < 4096 and 0 < start <= length - count * _DESCRIPTOR.size):
                raise Damaged(path, "its table of contents is cut off")
            file.seek(start)
            rows = _DESCRIPTOR.iter_unpack(file.read(count * _DESCRIPTOR.size))
        parts = tuple(
            Part(number, kind, name.rstrip(b"\0").decode(errors="replace"), offset, size)
            for kind, used, number, offset, size, name in rows
            if used
        )
        if not any(part.kind == _PARTITION for part in parts) or any(min(p.offset, p.size) < 0 for p in parts):
            raise Damaged(path, "its table of contents makes no sense")
        if (needed := max(part.offset + part.size for part in parts)) > length:
            raise Damaged(path, f"it has {length:,} of {needed:,} bytes")
        return cls(path, parts)

    @property
    def file_system(self) -> Part:
        return next(part for part in self.parts if part.kind == _PARTITION)

    @property
    def signatures(self) -> list[Part]:
        return [part for part in self.parts if part.kind == _SIGNATURE]

    def checksum(self) -> str:
        """Of the file system, as `ibstack build` recorded it; or nothing."""
        return next(
            (self._read(part).decode(errors="replace") for part in self.parts if part.name == CHECKSUM_NAME), ""
        )

    def labels(self) -> dict[str, str] | None:
        """None if the runtime that built the image kept them only inside its file system."""
        for part in self.parts:
            if part.kind == _JSON:
                # An image from a registry has other JSON too.
                with suppress(ValueError, KeyError, TypeError):
                    return dict(json.loads(self._read(part))["data"]["attributes"]["labels"])
        return None

    def _read(self, part: Part) -> bytes:
        with self.path.open("rb") as file:
            file.seek(part.offset)
            return file.read(min(part.size, 2**24))
