"""Reads and follows a run's logs."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.fabric.ports import natural_order
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.kinds import choice
from ibstack.host.runs.lifecycle import QueueWatch

_TROUBLE = re.compile(r"\b(WARN(ING)?|ERROR|CRITICAL|FATAL|Traceback)\b|\w*(Error|Warning|error):|^Hint:|^ibstack: ")
# Each job script opens its log with this line.
_HOST = re.compile(rb"(?m)^Job \S+ starts on (\S+)$")
_EXPLANATIONS = {
    r"madvise\(.*DONTFORK": "UCX has run out of memory mappings: raise vm.max_map_count, or set UCX_IB_FORK_INIT: n under ucx.env.",
    r"ibv_(reg_mr|create_cq).*(allocate memory|Out of memory)": (
        "UCX could not lock memory: `ibstack doctor --job` shows the node's limits."
    ),
    r"sched_setaffinity|[Ss]etting CPU affinity": (
        "dask-cuda wanted cores that Slurm did not give this job; the worker stays on those it has."
    ),
}


@dataclass(frozen=True)
class LogFilter:
    role: str | None = None
    node: str | None = None
    errors: bool = False

    @classmethod
    def checked(cls, role: str | None, node: str | None, errors: bool) -> LogFilter:
        plural = {"worker": "workers", "client": "clients"}
        return cls(role and choice("scheduler", "workers", "clients").read(plural.get(role, role)), node, errors)

    def takes(self, path: Path) -> bool:
        if self.role and not path.name.startswith(self.role.rstrip("s")):
            return False
        if not self.node:
            return True
        with path.open("rb") as file:
            return self.node.encode() in _HOST.findall(file.read(65536))


def explanation(line: str) -> str | None:
    return next((words for pattern, words in _EXPLANATIONS.items() if re.search(pattern, line)), None)


class _Cursor:
    def __init__(self, path: Path, errors_only: bool):
        self.path, self.errors_only = path, errors_only
        self.offset = 0
        self.in_trouble = False

    def new_lines(self, *, to_the_end: bool) -> Iterator[str]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for raw in file:
                if not raw.endswith(b"\n") and not to_the_end:
                    return
                self.offset += len(raw)
                line = raw.decode(errors="replace").rstrip("\n")
                self.in_trouble = bool(_TROUBLE.search(line)) or (self.in_trouble and line.startswith(" "))
                if self.in_trouble or not self.errors_only:
                    yield line
                if words := explanation(line):
                    yield f"Hint: {words}"


def read_logs(run: RunDirectory, wanted: LogFilter, *, follow: bool) -> Iterator[tuple[str, str]]:
    """Each line with the name of its log."""
    cursors: dict[Path, _Cursor] = {}
    queue = QueueWatch(run) if follow else None
    while True:
        last_pass = not follow or run.ending() is not None
        if last_pass and follow:
            time.sleep(1)  # for the jobs' last words
        for path in sorted(run.logs.glob("*.log"), key=lambda path: natural_order(path.name)):
            if path in cursors or wanted.takes(path):
                cursor = cursors.setdefault(path, _Cursor(path, wanted.errors))
                yield from ((path.stem, line) for line in cursor.new_lines(to_the_end=last_pass))
        if last_pass:
            return
        time.sleep(1)
        if queue:
            queue.latest()  # notices a run that has died without a word
