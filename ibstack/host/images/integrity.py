"""Whether an image is still what was built. Apptainer runs a damaged image until it reads the bad block."""

import hashlib
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ibstack.core.files import ibstack_home
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images.sif import CHECKSUM_NAME, Damaged, Sif

BLOCK = 2**20


def file_hash(path: Path, offset: int = 0, size: int = 2**63) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        stream.seek(offset)
        while block := stream.read(min(BLOCK, size)):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def named_hash(path: Path) -> str:
    """The hash that an image in a store is named by; nothing for any other file."""
    return path.stem if path.parent.name == "sha256" and re.fullmatch(r"[0-9a-f]{64}\.sif", path.name) else ""


def seal(path: Path, apptainer: Apptainer) -> None:
    """Record the file system's hash in the image, so that a copy outside any store can be checked too."""
    part = Sif.open(path).file_system
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(file_hash(path, part.offset, part.size))
        file.flush()
        apptainer.run("sif", "add", "--datatype=7", "--groupid=1", f"--filename={CHECKSUM_NAME}", path, file.name)


def verify(path: Path) -> bool:
    """Hashes the image, and raises Damaged. False if it was built by hand, so that there is no hash to compare."""
    sif = Sif.open(path)
    if expected := named_hash(path):
        found = file_hash(path)
    elif expected := sif.checksum():
        found = file_hash(path, sif.file_system.offset, sif.file_system.size)
    else:
        return False
    if found != expected:
        with suppress(OSError):
            _memo(path, "hash").unlink()
        raise Damaged(path, f"its hash is {found[:12]}, not {expected[:12]}")
    return True


def check(path: Path) -> None:
    once(path, "hash", lambda: verify(path))


def once(path: Path, subject: str, test: Callable[[], object]) -> None:
    """Runs a test that raises, unless this very file has passed it: any write or replacement changes its ctime."""
    memo = _memo(path, subject)
    if not memo.exists():
        test()
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.touch()


def _memo(path: Path, subject: str) -> Path:
    stat = path.stat()
    identity = (subject, str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return ibstack_home() / "cache/checked" / hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def stamp_of(image: Path) -> str:
    """Changes when the file does. Its hash would take seconds at each submission."""
    facts = image.stat()
    return f"{facts.st_size} {facts.st_mtime_ns}"
