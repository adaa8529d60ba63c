"""A fork server in a new Python, for when the first one's imports or variables are out of date."""

import gc
import pickle
import socket
import sys

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import Failure
from ibstack.runtime.agent import forkserver
from ibstack.runtime.agent.node import Node
from ibstack.runtime.startup.dask_settings import configure_job


def main(channel: socket.socket) -> None:
    gc.disable()
    node: Node
    node, path = pickle.load(sys.stdin.buffer)
    node.network.apply()
    configure_job(node.run)
    from ibstack.runtime.agent.worker import WorkerTemplate
    from ibstack.runtime.startup.preload import preload

    sys.path[:] = path
    try:
        template = WorkerTemplate.prepare(node, preload(node.spec.protocol, node.spec.preload))
    except IbstackError as error:
        forkserver.send(channel, Failure.of(error))
    else:
        forkserver.send(channel, Failure(""))
        forkserver.become_server(channel, template.run)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
