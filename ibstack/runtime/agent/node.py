"""What a node's workers have in common, and the fork servers that follow the first."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    agent_pid: int = field(default_factory=os.getpid)


class ServerSource:
    def __init__(self, node: Node):
        self._node = node

    async def try_preloads(self, variables: Mapping[str, str]) -> None:
        """Raises if a new worker could not load them."""
        if self._node.spec.preload:
            (await self.start(variables, is_trial=True)).close()

    async def start(self, variables: Mapping[str, str], *, is_trial: bool = False) -> socket.socket:
        """Returns its channel once it has done its imports."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", "-m", "ibstack.runtime.agent.new_forkserver", str(theirs.fileno())]
            server = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.PIPE, env={**os.environ, **variables}, pass_fds=[theirs.fileno()]
            )
        assert server.stdin
        server.stdin.write(pickle.dumps((self._node, sys.path, is_trial)))
        server.stdin.close()
        answer = await asyncio.to_thread(forkserver.receive, ours, Failure)
        if not answer or answer.error:
            ours.close()
            answer = answer or Failure("Python died in the workers' imports.", "its last lines are in the log.")
            raise IbstackError(answer.error, answer.hint)
        return ours
