"""Puts the worker and the task before each line that a task prints or logs. A node's workers share one log."""

import io
import logging
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from distributed.worker import thread_state

_LONGEST_KEY = 80


class _LabelledStream:
    def __init__(self, stream: TextIO, worker: str):
        self._stream, self._worker = stream, worker
        self._open_line = ""
        """The label of the line that has been begun and not ended."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not text or not isinstance(text, str):
            return self._stream.write(text)
        key = getattr(thread_state, "key", None)
        label = "" if key is None else f"[worker {self._worker}, task {' '.join(str(key)[:_LONGEST_KEY].split())}] "
        if self._open_line == label:
            start = ""
        else:
            start = f"\n{label}" if self._open_line else label
        self._open_line = "" if text.endswith("\n") else label
        self._stream.write(start + text[:-1].replace("\n", f"\n{label}") + text[-1])
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


def label_task_output(worker: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # One write for each line, so that no other worker's splits it.
            stream.reconfigure(line_buffering=True, write_through=False)
    sys.stdout, sys.stderr = _LabelledStream(sys.stdout, worker), _LabelledStream(sys.stderr, worker)
    if logging.lastResort:  # With no handler, Python would print a warning without its level.
        logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
