"""Errors meant for users: what happened, what to do, and where to read more."""

import difflib
from collections.abc import Iterable
from pathlib import Path

_MOST_CHARACTERS = 600


def _clipped(text: str, most: int) -> str:
    """Keeps the start, which says where, and the end, which says what is wrong."""
    return text if len(text) <= most else f"{text[: most // 3]} [...] {text[-most // 5 :]}"


class IbstackError(Exception):
    """Something failed. The command line exits with status 1.

    `message` says what, and `hint` what to do. `log` may name a file, and `excerpt` hold its last lines.
    """

    exit_status = 1

    def __init__(self, message: str, hint: str = "", log: Path | str | None = None, excerpt: str = ""):
        # Any of them may quote the input, which can be a megabyte.
        message, hint = _clipped(message, _MOST_CHARACTERS), _clipped(hint, _MOST_CHARACTERS)
        excerpt = "\n".join(_clipped(line, _MOST_CHARACTERS) for line in excerpt.split("\n"))
        super().__init__(message, hint, log, excerpt)
        self.message = message
        self.hint = hint
        self.log = log
        self.excerpt = excerpt

    def __str__(self) -> str:
        lines = [self.message]
        lines += [f"  | {line}" for line in self.excerpt.splitlines()]
        if self.hint:
            lines.append(f"Hint: {self.hint}")
        if self.log:
            lines.append(f"Log:  {self.log}")
        return "\n".join(lines)


class InputError(IbstackError, ValueError):
    """An IbstackError, and a ValueError: the request itself is wrong. The command line exits with status 2."""

    exit_status = 2


def suggest(word: str, known: Iterable[str], what: str) -> str:
    """A hint for a word that is not among the known ones."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.7)
    if close:
        return f"did you mean {close[0]}?"
    return f"the {what} are: {', '.join(names)}." if names else f"there are no {what}."


class OtherCluster(IbstackError):
    """The run is on a cluster that shares the home folder with this one."""


class SlurmDown(IbstackError):
    """slurmctld did not answer."""
