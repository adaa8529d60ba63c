"""The tasks that a worker is running, in a file that outlives it. Its last heartbeat may be seconds old."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import WorkerPlugin

_FILE, _LONGEST_KEY = "running-tasks", 200
_RUNNING = ("executing", "long-running")


def key_text(key: object) -> str:
    return str(key)[:_LONGEST_KEY]


class RunningTasks(WorkerPlugin):
    name = "ibstack-running-tasks"

    def __init__(self, directory: str):
        self._directory = directory

    def setup(self, worker: Any) -> None:
        self._state = worker.state
        self._file = os.open(Path(self._directory, _FILE), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if start in _RUNNING or finish in _RUNNING:
            keys = [key_text(task.key) for task in (*self._state.executing, *self._state.long_running)]
            with suppress(OSError):  # A full disk must not fail the task.
                os.pwrite(self._file, json.dumps(keys).encode() + b"\n", 0)


def last_running_tasks(directory: Path) -> list[str]:
    """Of the dead worker that had this directory."""
    try:
        return list(json.loads((directory / _FILE).read_bytes().partition(b"\n")[0]))
    except (OSError, ValueError):
        return []
