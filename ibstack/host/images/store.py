"""An image store: a plain folder of images kept by hash, with links for names. It needs no locks.

store.json              the format number
sha256/HASH.sif         an image, never written again
sha256/HASH.released    its date is when a name last left that image
NAME.sif, NAME@TAG.sif  relative links to images
"""

from __future__ import annotations

import errno
import grp
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import ibstack_home, read_json, temporary_sibling, write_json, write_text
from ibstack.core.manifest import Manifest
from ibstack.core.settings.spec import NO_IMAGE
from ibstack.host.images import integrity
from ibstack.host.images.sif import Sif

STORE_FORMAT = 1
LATEST = "latest"
_WORD = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}"


@dataclass(frozen=True)
class Image:
    path: Path
    """In a store, the path by hash, which a later publish leaves alone."""
    manifest: Manifest


@dataclass(frozen=True, order=True)
class Name:
    name: str
    tag: str = LATEST

    @classmethod
    def parse(cls, text: str) -> Name:
        match = re.fullmatch(f"({_WORD})(?::({_WORD}))?", text)
        if not match or match[1] == "sha256" or text.endswith(".sif"):
            raise InputError(
                f"{text!r} cannot name an image.",
                "write NAME or NAME:TAG with letters, digits, dots, hyphens and underscores, and no .sif.",
            )
        return cls(match[1], match[2] or LATEST)

    @classmethod
    def new(cls, text: str) -> Name:
        """Parses a name that an image is about to get."""
        if (name := cls.parse(text)) == cls(NO_IMAGE):
            raise InputError(f"{NO_IMAGE} cannot name an image: it means that a run has none.", "choose another name.")
        return name

    @property
    def file_name(self) -> str:
        # Apptainer would take a colon for the start of an address.
        return str(self).replace(":", "@") + ".sif"

    def __str__(self) -> str:
        return self.name if self.tag == LATEST else f"{self.name}:{self.tag}"


@dataclass(frozen=True)
class Store:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> Store:
        store = cls(Path(os.path.realpath(os.path.expanduser(path))))
        found = read_json(store.path / "store.json").get("format", STORE_FORMAT)
        if found != STORE_FORMAT:
            raise InputError(
                f"the store {store.path} has format {found}, and this ibstack reads format {STORE_FORMAT}.",
                "upgrade ibstack.",
            )
        return store

    @classmethod
    def own(cls) -> Store:
        return cls.at(ibstack_home() / "images")

    @property
    def by_hash(self) -> Path:
        return self.path / "sha256"

    def link(self, name: Name) -> Path:
        return self.path / name.file_name

    def images(self) -> list[Path]:
        return sorted(path for path in _listing(self.by_hash) if integrity.named_hash(path))

    def target(self, link: Path) -> Path | None:
        try:
            return self.path / os.readlink(link)
        except OSError:
            return None

    def names(self) -> dict[Name, Path]:
        found = {}
        for link in _listing(self.path):
            if link.suffix == ".sif":
                with suppress(InputError):
                    found[Name.parse(link.stem.replace("@", ":"))] = self.target(link) or link
        return dict(sorted(found.items()))

    def claimed(self) -> set[Path | None]:
        """Images that have a name, or are about to get one."""
        # Twice, because one listing can miss a link that is being renamed.
        return {self.target(link) for _ in range(2) for link in _listing(self.path)}

    def add(self, file: Path, name: Name | None, *, public: bool = False, group: str | None = None) -> Path:
        """Copy an image in. Unless it is `public` or for a `group`, the umask says who may read it."""
        gid = _group_id(group) if group else -1
        with self._writing():
            self._create(public or bool(group))
            mode = 0o550 if group else 0o555 if public else 0o555 & ~_umask()
            with temporary_sibling(self.by_hash / "image") as partial:
                image = self.by_hash / f"{_copy(file, partial, mode, gid)}.sif"
                with self._naming(image, name):
                    self._put(partial, image, name, set_readers=public or bool(group))
        # The bytes were hashed on their way in.
        integrity.once(image, "hash", lambda: None)
        return image

    def tag(self, image: Path, name: Name) -> None:
        with self._writing(), self._naming(image, name):
            if not image.exists():
                raise IbstackError(f"{image} has just been pruned.", "publish it again.")

    def untag(self, name: Name) -> None:
        with self._writing():
            self._release(name)
            self.link(name).unlink()

    def _create(self, shared: bool) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is not a folder.", "give --store a folder, or a new name.")
        if shared:
            make_public_folder(self.path)
            # A folder that was in use before is not ours to open up.
            if not any(self.path.iterdir()):
                _grant(self.path, 0o555)
        self.by_hash.mkdir(parents=True, exist_ok=True)
        # Whoever may publish a name may add an image.
        _grant(self.by_hash, stat.S_IMODE(self.path.stat().st_mode) | (0o555 if shared else 0))
        if not (self.path / "store.json").exists():
            write_json(self.path / "store.json", {"format": STORE_FORMAT}, mode=0o644)

    def _put(self, partial: Path, image: Path, name: Name | None, set_readers: bool) -> None:
        try:
            # Not a rename: on NFS that would pull the same image from under the runs that use it.
            os.link(partial, image)
        except FileExistsError:
            try:
                integrity.verify(image)
            except InputError:
                partial.replace(image)
            else:
                if set_readers:
                    self._match_access(image, partial.stat(), name)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EXDEV):
                raise
            partial.replace(image)

    def _match_access(self, image: Path, wanted: os.stat_result, name: Name | None) -> None:
        if readers(image.stat()) == readers(wanted):
            return
        others = [str(other) for other, path in self.names().items() if path == image and other != name]
        if others and readers(image.stat()) != "owner":
            raise InputError(
                f"this image is in the store as {', '.join(others)}, readable by {readers(image.stat())}.",
                "all names of an image have the same readers: remove those names, or use another store.",
            )
        os.chown(image, -1, wanted.st_gid)
        image.chmod(stat.S_IMODE(wanted.st_mode))

    @contextmanager
    def _naming(self, image: Path, name: Name | None) -> Iterator[None]:
        """The link is made first, under a hidden name, so that a prune leaves the image alone."""
        if not name:
            yield
            return
        with temporary_sibling(self.link(name)) as claim:
            claim.symlink_to(image.relative_to(self.path))
            self._release(name)
            yield
            claim.replace(self.link(name))

    def _release(self, name: Name) -> None:
        link = self.link(name)
        if link.exists() and not link.is_symlink():
            raise InputError(f"{link} is a file that ibstack did not publish.", "move it away, or use another name.")
        if (old := self.target(link)) and old.parent == self.by_hash and old.exists():
            with suppress(OSError):  # removing a name has to work on a full disk
                write_text(old.with_suffix(".released"), "", mode=0o644)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise IbstackError(
                f"cannot write to the store {self.path}: {error.strerror}. Its names are unchanged.",
                f"free some space, as with `ibstack images prune --store {self.path}`."
                if full
                else "ask its owner for write access, or give a --store of your own.",
            ) from error


def readers(status: os.stat_result) -> str:
    if status.st_mode & stat.S_IROTH:
        return "everyone"
    if not status.st_mode & stat.S_IRGRP:
        return "owner"
    try:
        return f"group {grp.getgrgid(status.st_gid).gr_name}"
    except KeyError:
        return f"group {status.st_gid}"


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _group_id(group: str) -> int:
    try:
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InputError(f"there is no group {group}.", "`id -Gn` lists yours.") from None
    if os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups()):
        raise InputError(f"you are not in the group {group}.", "`id -Gn` lists yours.")
    return gid


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def make_public_folder(path: Path) -> None:
    """Those of its folders that are new can be read by every account, whatever the umask."""
    for folder in [folder for folder in (*reversed(path.parents), path) if not folder.exists()]:
        folder.mkdir(exist_ok=True)
        _grant(folder, 0o555)


def _grant(folder: Path, bits: int) -> None:
    status = folder.stat()
    if status.st_mode & bits != bits and os.geteuid() in (0, status.st_uid):
        folder.chmod(stat.S_IMODE(status.st_mode) | bits)


def _copy(source: Path, target: Path, mode: int, gid: int) -> str:
    """Returns the hash of what was written, once it is on the disk."""
    digest = hashlib.sha256()
    with (
        source.open("rb") as reader,
        open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as writer,
    ):
        while block := reader.read(integrity.BLOCK):
            digest.update(block)
            writer.write(block)
        writer.flush()
        os.fchown(writer.fileno(), -1, gid)
        os.fchmod(writer.fileno(), mode)
        os.fsync(writer.fileno())
    Sif.open(target)  # the source may have been cut short meanwhile
    return digest.hexdigest()
