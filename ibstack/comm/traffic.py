"""The bytes that this process has sent, by what carried them."""

from ibstack.core.run.history import TRANSPORTS

RDMA, WITHIN_NODES, TCP = TRANSPORTS
sent = dict.fromkeys(TRANSPORTS, 0)
