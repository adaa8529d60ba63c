"""Which files may run as this account without being named: its own, root's, and those in a folder that it trusts."""

import os
import pwd
import shlex
import stat
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.files import ibstack_home
from ibstack.core.records import read_record, write_record


@dataclass(frozen=True)
class TrustedFolders:
    """trusted.json, which `ibstack trust` writes."""

    folders: tuple[str, ...] = ()
    format: int = 1


def _trust_file() -> Path:
    return ibstack_home() / "trusted.json"


def trusted_folders() -> tuple[str, ...]:
    return (read_record(_trust_file(), TrustedFolders) or TrustedFolders()).folders


def set_trusted_folders(folders: tuple[str, ...]) -> None:
    _trust_file().parent.mkdir(parents=True, exist_ok=True)
    write_record(_trust_file(), TrustedFolders(folders))


def is_in_trusted_folder(path: Path) -> bool:
    """A link counts where it lies, not where it leads."""
    return any(map((path.parent.resolve() / path.name).is_relative_to, trusted_folders()))


def why_untrusted(path: Path, opened: os.stat_result | None = None) -> str:
    """Who else decides what the path holds, or nothing. `opened` describes it as it was opened, so it cannot be swapped."""
    target = opened or path.stat()
    strangers = {path.lstat().st_uid, target.st_uid} - {os.getuid(), 0}
    if strangers:
        objection = f"belongs to {account_name(strangers.pop())}"
    elif target.st_mode & stat.S_IWOTH:
        objection = "can be changed by every account"
    else:
        return ""
    return "" if is_in_trusted_folder(path) else objection


def require_own(path: Path, opened: os.stat_result | None = None) -> None:
    if objection := why_untrusted(path, opened):
        folder = path.absolute() if path.is_dir() else path.absolute().parent
        raise InputError(
            f"{path.absolute()} {objection}, and could run commands as you.",
            f"if you trust everybody who can write there, run `ibstack trust {shlex.quote(str(folder))}`.",
        )


def world_writable_ancestor(folder: Path) -> Path | None:
    """The folder, or one above it, in which every account may rename what is another's."""
    for place in (folder, *folder.parents):
        mode = place.stat().st_mode if os.path.exists(place) else 0
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX and not is_in_trusted_folder(place):
            return place
    return None


def account_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"the account with uid {uid}"
