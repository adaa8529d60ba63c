"""A modulefile for Lmod that makes an image its user's default."""

import os
import shutil
from pathlib import Path

from ibstack.core.files import write_text
from ibstack.core.manifest import Manifest
from ibstack.host.images.store import Name, Store, make_public_folder


def install(text: str, tree: Path, name: Name) -> Path:
    # Not ibstack/NAME: Lmod gives a meaning of its own to a version named default.
    path = tree.absolute() / f"ibstack-{name.name}" / f"{name.tag}.lua"
    make_public_folder(path.parent)
    write_text(path, text, mode=0o644)
    return path


def modulefile(store: Store, name: Name, manifest: Manifest) -> str:
    """It names the image's link, which outlives a republish and a prune; each run pins what that points at."""
    summary = "Dask {dask}, Python {python}, UCX {ucx}".format(**manifest.versions)
    usage = "ibstack submit --workers 32 --wait\napptainer exec $IBSTACK_IMAGE python job.py"
    lines = [
        "-- Written by `ibstack images module`.",
        _call("whatis", f"ibstack image {name}: {summary}"),
        _call("help", f"Dask on Slurm over InfiniBand: {summary}.\n\n{usage}"),
        _call("family", "ibstack_image"),
        _call("setenv", "IBSTACK_IMAGE", str(store.link(name))),
        _call("prepend_path", "IBSTACK_IMAGES", str(store.path)),
    ]
    programs = (shutil.which("ibstack"), shutil.which("apptainer") or shutil.which("singularity"))
    folders = dict.fromkeys(os.path.dirname(os.path.abspath(program)) for program in programs if program)
    # Last on PATH: these folders also hold a Python and other tools, which must not hide the user's.
    lines += [_call("append_path", "PATH", f) for f in folders if f not in ("/usr/bin", "/bin", "/usr/local/bin")]
    return "\n".join(lines) + "\n"


def _call(function: str, *arguments: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    return function + "(" + ", ".join(f'"{argument.translate(escapes)}"' for argument in arguments) + ")"
