"""Reads and follows a run's logs."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.fabric.ports import natural_order
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.value_types import choice
from ibstack.host.runs.lifecycle import QueueWatch

_BLOCK_BYTES = 2**20
# A plain search for these is a hundred times quicker than a pattern, which then sees only their lines.
_SIGNS = b"WARN,ERROR,CRITICAL,FATAL,Traceback,rror:,Warning:,Hint:,ibstack: ,Key: ,Exception: ".split(b",")
_TROUBLE = re.compile(
    rb"\b(WARN(ING)?|ERROR|CRITICAL|FATAL|Traceback)\b|([Ee]rror|Warning):"
    rb"|ibstack: the script exited|^(Hint:|(ibstack|Key|Exception): )"  # Dask reports a failed task on lines of their own.
)
# Dask logs these as warnings in every shuffle, and when a worker retires with a heartbeat under way.
_ROUTINE = re.compile(
    rb" - WARNING - (Shuffle \w+ (initialized by task|deactivated due to stimulus) "
    rb"|Received heartbeat from unregistered|Scheduler was unaware of this worker)"
)
_TASK_LABEL = re.compile(rb"^\[worker \S+, task .*?\] (?=\S)")
_INDENTED_LINES = re.compile(rb"(?:(?:\[worker \S+, task .*?\] )? .*\n?)*")
# Python prints the text of a sys.exit with no word that marks it, so the line before this one is shown too.
_SCRIPT_FAILED = b"ibstack: the script exited"
# Each job script opens its log with this line.
_HOST = re.compile(rb"(?m)^Job \S+ starts on (\S+)$")
_NO_MAPPINGS = "UCX has run out of memory mappings: raise vm.max_map_count, or set UCX_IB_FORK_INIT: n under ucx.env."
_NO_LOCKING = "UCX could not lock memory: `ibstack doctor --job` shows the node's limits."
_NO_CORES = "dask-cuda wanted cores that Slurm did not give this job; the worker stays on those it has."
# A line with the first word, and with any of the others.
_EXPLANATIONS = {
    (b"madvise(", b"DONTFORK"): _NO_MAPPINGS,
    (b"ibv_reg_mr", b"allocate memory", b"Out of memory"): _NO_LOCKING,
    (b"ibv_create_cq", b"allocate memory", b"Out of memory"): _NO_LOCKING,
    (b"sched_setaffinity", b""): _NO_CORES,
    (b"etting CPU affinity", b""): _NO_CORES,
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


def _lines_with(block: bytes, words: Iterable[bytes]) -> list[tuple[int, int]]:
    """Their starts and ends, in order."""
    spans = set()
    for word in words:
        end = 0
        while (found := block.find(word, end)) >= 0:
            start, end = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found) + 1 or len(block)
            spans.add((start, end))
    return sorted(spans)


def _last_line(text: bytes) -> bytes:
    return text[text.rfind(b"\n", 0, -1) + 1 :]


def explained(block: bytes) -> bytes:
    """With a hint after each line that has one."""
    pieces, done = [], 0
    for start, end in _lines_with(block, (first for first, *_ in _EXPLANATIONS)):
        line = block[start:end]
        for (first, *others), words in _EXPLANATIONS.items():
            if first in line and any(other in line for other in others):
                pieces.append(block[done:end].removesuffix(b"\n") + f"\nHint: {words}\n".encode())
                done = end
                break
    return b"".join([*pieces, block[done:]])


class _Cursor:
    def __init__(self, path: Path, errors_only: bool):
        self._path, self._errors_only = path, errors_only
        self._offset = 0
        self._in_trouble = self._in_a_line = False
        self._passed_over = b""
        """The last line so far, unless it has been shown."""

    def new_text(self, *, to_the_end: bool) -> Iterator[str]:
        """Blocks of whole lines, each line after the log's name. Only a line that is longer than a block is in pieces."""
        label = f"{self._path.stem}| "
        with self._path.open("rb") as file:
            while True:
                file.seek(self._offset)
                block = file.read(_BLOCK_BYTES)
                is_last = len(block) < _BLOCK_BYTES
                if not (is_last and to_the_end):
                    block = block[: block.rfind(b"\n") + 1] or (b"" if is_last else block)
                self._offset += len(block)
                if is_last and to_the_end and (block or self._in_a_line) and not block.endswith(b"\n"):
                    block += b"\n"
                if text := self._chosen(explained(block)).decode(errors="replace"):
                    start, self._in_a_line = "" if self._in_a_line else label, not text.endswith("\n")
                    yield start + text[:-1].replace("\n", f"\n{label}") + text[-1]
                if is_last:
                    return

    def _chosen(self, block: bytes) -> bytes:
        if not self._errors_only or not block:
            return block

        def with_details(end: int) -> int:
            details = _INDENTED_LINES.match(block, end)
            return details.end() if details else end

        first = (block.find(b"\n") + 1 or len(block)) if self._in_a_line else 0
        done = with_details(first) if self._in_trouble else 0
        pieces = [block[:done]]
        for start, end in _lines_with(block, _SIGNS):
            line = _TASK_LABEL.sub(b"", block[start:end])
            if start >= done and _TROUBLE.search(line) and not _ROUTINE.search(line):
                if line.startswith(_SCRIPT_FAILED):
                    pieces.append(_last_line(block[done:start]) if start else self._passed_over)
                done = with_details(end)
                pieces.append(block[start:done])
        self._in_trouble, self._passed_over = done == len(block), _last_line(block[done:])
        return b"".join(pieces)


def read_logs(run: RunDirectory, wanted: LogFilter, *, follow: bool) -> Iterator[str]:
    cursors: dict[Path, _Cursor] = {}
    queue = QueueWatch(run) if follow else None
    while True:
        last_pass = not follow or run.ending() is not None
        if last_pass and follow:
            time.sleep(1)  # for the jobs' last words
        for path in sorted(run.logs.glob("*.log"), key=lambda path: natural_order(path.name)):
            if path in cursors or wanted.takes(path):
                cursor = cursors.setdefault(path, _Cursor(path, wanted.errors))
                yield from cursor.new_text(to_the_end=last_pass)
        if last_pass:
            return
        time.sleep(1)
        if queue:
            queue.latest()  # notices a run that has died without a word
