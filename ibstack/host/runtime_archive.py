"""runtime.zip: this ibstack, in a form that any Python can import. A run carries it, and each role runs it."""

import hashlib
import io
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from ibstack._version import __version__
from ibstack.core.files import ibstack_home
from ibstack.host.assets import PACKAGE, asset

_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: ibstack\nVersion: {__version__}\n",
    "entry_points.txt": "[distributed.comm.backends]\ntls-ucx = ibstack.comm.backend:TlsUcxBackend\n",
}


def _contents() -> dict[str, bytes]:
    modules = (file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "_assets"))
    files = {str(file.relative_to(PACKAGE.parent)): file for file in modules}
    # With no container, a run's script can submit runs of its own.
    files |= {f"ibstack/_assets/slurm/{file.name}": file for file in asset("slurm").iterdir()}
    files["__main__.py"] = PACKAGE / "runtime/bootstrap.py"
    metadata = {f"ibstack-{__version__}.dist-info/{name}": text.encode() for name, text in _METADATA.items()}
    return {name: file.read_bytes() for name, file in files.items()} | metadata


def make_archive() -> bytes:
    """It holds no dates, so the same source gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(_contents().items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpacked(archive: bytes) -> Path:
    """A folder for the roles that this host starts. There Python keeps its byte code, and a kernel outlives its run."""
    folder = ibstack_home() / "cache" / f"runtime-{hashlib.sha256(archive).hexdigest()[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".runtime-", dir=folder.parent) as partial:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(partial, "whole"))
            Path(partial, "whole").chmod(0o700)
            try:
                Path(partial, "whole").rename(folder)
            except OSError:
                if not folder.exists():  # Else another command was quicker.
                    raise
    return folder
