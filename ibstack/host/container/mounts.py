"""The folders that a run's containers see."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.manifest import IMAGE_PREFIX
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import user_name
from ibstack.host.container.apptainer import Bind

_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr", "/usr/lib", "/var")
# No automatic bind goes here. Bash reads the pattern too.
RESERVED = (
    "/(opt|run|usr|usr/local|var|var/lib)?"
    "|/(bin|boot|dev|etc|lib[^/]*|proc|sbin|sys|opt/ibstack|usr/(bin|include|lib[^/]*|sbin|share))(/.*)?"
)
_MOST_ENTRIES, _MOST_LINKS = 5000, 100


def _parse_one(text: str, workdir: Path) -> Bind:
    """SOURCE[:TARGET[:ro]]. A folder that exists is taken whole, colons and all."""

    def on_host(name: str) -> str:
        return os.path.normpath(workdir / os.path.expanduser(name))

    source, target, mode, *extra = [text, "", ""] if os.path.exists(on_host(text)) else [*text.split(":"), "", ""]
    if target in ("ro", "rw") and not mode:
        target, mode = "", target
    if any(extra) or mode not in ("", "ro", "rw") or (target and not target.startswith("/")):
        raise InputError(f"cannot read the bind {text!r}.", "write SOURCE, SOURCE:/TARGET or SOURCE:/TARGET:ro.")
    bind = Bind(on_host(source), target or on_host(source), mode == "ro")
    if Path(bind.target).is_relative_to("/dev/infiniband"):
        raise InputError("a bind of /dev/infiniband breaks the devices.", "remove it: ibstack passes them in itself.")
    if _hides_image(Path(bind.target)):
        raise InputError(f"a bind at {bind.target} would hide the image's own files.", "bind a folder inside it.")
    return bind


def parse_binds(texts: Sequence[str], workdir: Path) -> list[Bind]:
    """As for Apptainer, a comma parts two binds, unless it belongs to a folder's name."""
    binds = []
    for text in texts:
        is_one = any(
            os.path.exists(workdir / os.path.expanduser(name)) for name in (text, text.partition(":")[0]) if "," in name
        )
        binds += [_parse_one(part, workdir) for part in ([text] if is_one else re.split(r",(?=[/~])", text))]
    return binds


def _hides_image(target: Path) -> bool:
    return str(target) in _SYSTEM_FOLDERS or IMAGE_PREFIX.is_relative_to(target)


def is_image_folder(folder: Path) -> bool:
    programs = (str(IMAGE_PREFIX), "/bin", "/dev", "/usr/bin", "/usr/lib")
    return _hides_image(folder) or any(folder.is_relative_to(place) for place in programs)


def run_binds(
    spec: Spec, run_path: Path, *workdirs: Path, read_only: Sequence[str] = (), more: Sequence[Bind] = ()
) -> list[Bind]:
    """All binds of a run. The user's win over the automatic ones and `more`, and start from the first working folder."""
    own = [Bind(str(path), str(path)) for path in (*workdirs, run_path) if not _hides_image(path)]
    own += [*script_binds(spec.preload, workdirs[0]), *more, *(Bind(folder, folder, True) for folder in read_only)]
    explicit = parse_binds(spec.bind, workdirs[0])
    by_target = {bind.target: bind for bind in (*own, *reversed(explicit))}
    # A folder's bind would hide those inside it that came before.
    return sorted(by_target.values(), key=lambda bind: bind.target.count("/"))


def linked_folders(*workdirs: Path) -> list[str]:
    """The folders that links in the working folders point to. Each host binds those that it has."""
    linked = dict.fromkeys(folder for workdir in dict.fromkeys(workdirs) for folder in _link_targets(workdir))
    return list(linked)[:_MOST_LINKS]


def moved_home() -> list[str]:
    """$HOME, if it is not the account's home folder, which is the one that Apptainer binds."""
    home = os.environ.get("HOME", "")
    return [home] if home.startswith("/") and home != os.path.expanduser(f"~{user_name()}") else []


def _link_targets(workdir: Path) -> Iterator[str]:
    """The targets of the links in the folder and its direct subfolders. A file stands for the folder that holds it."""
    entries = _entries(workdir)
    for folder in [e for e in entries if e.is_dir(follow_symlinks=False) and not e.name.startswith(".")]:
        entries += _entries(Path(folder.path)) if len(entries) < _MOST_ENTRIES else []
    for link in (Path(entry.path) for entry in entries if entry.is_symlink()):
        for target in (Path(os.path.realpath(link)), Path(os.path.normpath(link.parent / link.readlink()))):
            if os.path.exists(target) and not target.is_relative_to(workdir):
                is_whole = os.path.isdir(target) or re.fullmatch(RESERVED, str(target.parent))
                yield str(target if is_whole else target.parent)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, _MOST_ENTRIES))
    except OSError:
        return []


def script_binds(command: Sequence[str], workdir: Path) -> list[Bind]:
    """The folders of scripts and Jupyter connection files that a command names outside the working folder."""
    scripts = [word for word in command[:2] if "/" in word] + [w for w in command if w.endswith((".py", ".json"))]
    files = [Path(os.path.normpath(workdir / word)) for word in scripts]
    outside = [file.parent for file in files if os.path.isfile(file) and not file.is_relative_to(workdir)]
    return [Bind(str(folder), str(folder)) for folder in outside if not is_image_folder(folder)]


def needs_a_container(spec: Spec, workdir: Path) -> str:
    """Names a setting that only a container can honour."""
    if spec.trusted_keys:
        return "trusted_keys"
    if spec.contain:
        return "contain"
    binds = parse_binds(spec.bind, workdir)
    return next((f"the bind {bind.text()}" for bind in binds if bind.source != bind.target or bind.read_only), "")


def check_binds_without_container(spec: Spec, workdir: Path) -> None:
    if setting := needs_a_container(spec, workdir):
        raise InputError(f"{setting} needs a container.", "name an image, or remove it.")


def check_sources(spec: Spec, workdir: Path) -> None:
    for bind in parse_binds(spec.bind, workdir):
        if not os.path.exists(bind.source):
            raise InputError(f"the bind {bind.source} does not exist.", "create it, or correct `bind`.")
    for name in spec.preload:
        if name.endswith(".py") and not (workdir / name).exists():
            raise InputError(f"the preload script {name} does not exist.", "give its path from the current folder.")
