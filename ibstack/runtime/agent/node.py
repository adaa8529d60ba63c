"""What a node's workers have in common, and fork servers that bring them the code as it is now."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Failure
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.agent import forkserver
from ibstack.runtime.startup.network import Network


@dataclass(frozen=True)
class Node:
    run: RunDirectory
    spec: Spec
    group: Group
    scheduler: str
    network: Network
    scratch: Path


class ServerSource:
    def __init__(self, node: Node, preloaded: Mapping[str, int]):
        """`preloaded` has the dates of the files that the user's preloads have imported."""
        self._node, self._dates = node, preloaded

    def is_outdated(self, *, for_all: bool) -> bool:
        """A preload may read any file. But while other workers stay, each new server is one more copy of the imports."""
        return bool(self._dates) and (for_all or dates_of(self._dates) != self._dates)

    async def start(self, variables: Mapping[str, str]) -> socket.socket:
        """Returns its channel once it has done its imports."""
        dates, (ours, theirs) = dates_of(self._dates), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", "-m", "ibstack.runtime.agent.fresh_server", str(theirs.fileno())]
            server = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.PIPE, env={**os.environ, **variables}, pass_fds=[theirs.fileno()]
            )
        assert server.stdin
        server.stdin.write(pickle.dumps((self._node, sys.path)))
        server.stdin.close()
        answer = await asyncio.to_thread(forkserver.receive, ours, Failure)
        if not answer or answer.error:
            ours.close()
            answer = answer or Failure("Python died in the workers' imports.", "its last lines are in the log.")
            raise IbstackError(answer.error, answer.hint)
        self._dates = dates
        return ours


def dates_of(files: Iterable[str]) -> dict[str, int]:
    return {file: os.stat(file).st_mtime_ns if os.path.exists(file) else 0 for file in files}
