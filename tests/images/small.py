"""Real SIF files with a manifest and random contents. They cannot run, and a store does not need them to."""

import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from ibstack.core.manifest import MANIFEST_LABEL, Manifest
from ibstack.core.run.files import RUN_FORMAT
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images.integrity import seal
from tests.images.people import APPTAINER


def small_image(folder, size=2**16, sealed=True, **manifest):
    work = Path(tempfile.mkdtemp(dir=folder))
    work.chmod(0o755)
    versions = {"python": "3.12.0", "dask": "2026.1.0", "ucx": "1.22.0"}
    values = {"architecture": platform.machine(), "run_formats": (RUN_FORMAT,), "versions": versions} | manifest
    labels = {MANIFEST_LABEL: Manifest(**values).to_label()}
    (work / "inspect-metadata.json").write_text(json.dumps({"data": {"attributes": {"labels": labels}}}))
    (work / "contents").write_bytes(os.urandom(size))
    partition = "--datatype=4 --parttype=2 --partfs=1 --partarch=2"
    for command in (
        "new small.sif",
        "add --groupid=1 --datatype=6 small.sif inspect-metadata.json",
        f"add --groupid=1 {partition} small.sif contents",
    ):
        subprocess.run([APPTAINER, "sif", *command.split()], cwd=work, check=True)
    if sealed:
        seal(work / "small.sif", Apptainer(APPTAINER))
    return work / "small.sif"


def flip_a_bit(path, back=1000):
    """In place, with its size and date as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-back, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
