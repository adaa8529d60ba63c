"""A fork server in a new Python, for when the first one's variables are out of date, or a trial of the preloads."""

import gc
import os
import pickle
import socket
import sys

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import Failure
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.memory import memory_limit
from ibstack.runtime.agent.node import Node
from ibstack.runtime.startup.dask_settings import configure_job


def main(channel: socket.socket) -> None:
    gc.disable()
    node: Node
    node, path, is_trial = pickle.load(sys.stdin.buffer)
    node.network.apply()
    configure_job(node.run)
    from ibstack.runtime.agent.worker import WorkerTemplate
    from ibstack.runtime.startup.preload import import_libraries, load_preloads

    sys.path[:] = path
    import_libraries(node.spec.protocol, node.run.record.preloads, memory_limit(node.group))
    if is_trial:
        try:
            load_preloads(node.run.record.preloads)
            forkserver.send(channel, Failure(""))
        except IbstackError as error:
            forkserver.send(channel, Failure.of(error))
        os._exit(0)  # A preload may have started threads.
    template = WorkerTemplate.prepare(node)
    forkserver.send(channel, Failure(""))
    forkserver.become_server(channel, template.run)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
