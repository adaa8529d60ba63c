"""Links: one UCX endpoint to a peer, shared by the connections to it and closed with the last of them."""

import asyncio
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ibstack.comm import gpu_memory, libucp, transports
from ibstack.comm.buffers import BufferPool
from ibstack.comm.ucx_worker import Transfer, UcxWorker, open_worker
from ibstack.comm.wire_format import Hello

_DRAINED_TAGS = 16
# For a peer that seems to be on another fabric. For any other it is UCX that gives up, since a peer may just be busy.
_TRIAL_SECONDS = 5


def _random_number() -> int:
    return int.from_bytes(os.urandom(8), "little")


def _separate_fabrics(theirs: str | None) -> libucp.UcxError:
    return libucp.UcxError(f"the two ends are on separate fabrics ({transports.fabric()}, and {theirs})")


class LoopUcx:
    """The UCX worker of one event loop, and its links to peers."""

    def __init__(self, loop: asyncio.AbstractEventLoop):
        self.loop = loop
        self.name = _random_number()
        self.buffers = BufferPool(loop)
        self.links: dict[int, Link] = {}
        """Keyed by the peer's name, as `endpoints_made` is."""
        self.endpoints_made: Counter[int] = Counter()
        self.failed_paths: dict[int, str] = {}
        """For each peer that was alive when a transfer with it failed, the reason."""
        self.other_fabrics: set[str] = set()
        """The fabrics on which a peer could not be reached."""
        self._opening: asyncio.Task[UcxWorker] | None = None
        self._opened_for_gpu = False

    @property
    def takes_gpu_memory(self) -> bool:
        return self._opened_for_gpu if self._opening else gpu_memory.is_enabled

    async def start(self) -> None:
        """Loading UCX and opening the devices would stall the loop. If it fails, new_link() says why."""
        if not self._opening:
            self._opened_for_gpu = gpu_memory.is_enabled
            self._opening = self.loop.create_task(self._open())
        if not self._opening.done():
            await asyncio.wait([self._opening])

    async def _open(self) -> UcxWorker:
        if self._opened_for_gpu:
            gpu_memory.enter_context()
        return UcxWorker(await asyncio.to_thread(self._open_worker), self.loop)

    def _open_worker(self) -> int:
        if self._opened_for_gpu:
            gpu_memory.enter_context()
        return open_worker(transports.context(gpu=self._opened_for_gpu))

    def new_link(self, peer: int) -> "Link":
        if not self._opening:
            raise libucp.UcxError("UCX has not been started")
        shared = self._opening.result()
        if transports.has_network(transports.wanted()):
            return Link(self, peer, shared, self.endpoints_made[peer])
        # A peer that is killed while it writes to a worker's queue in shared memory blocks that queue for good.
        return Link(self, peer, UcxWorker(self._open_worker(), self.loop), 0, owns_worker=True)

    def close(self) -> None:
        if (opening := self._opening) and opening.done() and not opening.cancelled() and not opening.exception():
            opening.result().close()


_by_loop: dict[asyncio.AbstractEventLoop, LoopUcx] = {}
_lock = threading.Lock()
_inherited: list[LoopUcx] = []


def _forget_after_fork() -> None:
    global _lock
    _inherited.extend(_by_loop.values())  # the parent's: neither to be used nor torn down
    _by_loop.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)


def current_ucx() -> LoopUcx:
    loop = asyncio.get_running_loop()
    if ucx := _by_loop.get(loop):
        return ucx
    with _lock:
        for ended in [other for other in _by_loop if other.is_closed()]:
            _by_loop.pop(ended).close()
        return _by_loop.setdefault(loop, LoopUcx(loop))


@dataclass(eq=False)
class _Endpoint:
    handle: int = 0
    users: int = 0
    trial: Transfer | None = None
    """An empty message, which shows that the peer can be reached before any frame depends on it."""


@dataclass(eq=False)
class Link:
    ucx: LoopUcx
    peer: int
    worker: UcxWorker
    ordinal: int
    owns_worker: bool = False
    token: int = field(default_factory=_random_number)
    users: int = 0
    endpoints: dict[int, _Endpoint] = field(default_factory=dict)
    """By the token of the peer's link. There are two only while an old one of the peer's is closing."""
    drains: deque[Transfer] = field(default_factory=deque)

    def retire(self) -> None:
        """Takes this link out of use: later connections get a fresh one."""
        if self.ucx.links.get(self.peer) is self:
            del self.ucx.links[self.peer]

    def endpoint_to(self, hello: Hello) -> _Endpoint:
        if hello.token not in self.endpoints:
            # UCX pairs the nth endpoint of one side with the nth of the other. A broken greeting puts them out of
            # step, and every later endpoint would be paired with a closed one.
            made = self.ucx.endpoints_made
            while made[self.peer] < hello.ordinal:
                made[self.peer] += 1
                self.worker.disconnect(self.worker.connect(hello.address, self.retire))
            made[self.peer] += 1
            self.endpoints[hello.token] = _Endpoint(self.worker.connect(hello.address, self.retire))
        return self.endpoints[hello.token]

    def drop_unused_endpoints(self) -> None:
        """Keeps them while a connection awaits its greeting, since the peer may have given it one of them already."""
        if sum(endpoint.users for endpoint in self.endpoints.values()) == self.users:
            for token in [token for token, endpoint in self.endpoints.items() if not endpoint.users]:
                self.retire()  # the peer's endpoint is paired with this one, and is of no use without it
                self.worker.disconnect(self.endpoints.pop(token).handle)

    def drain(self, tag: int) -> None:
        """Turns away what may still come for a closed connection, so that the peer can free it."""
        transfer = self.worker.receive(tag, [memoryview(bytearray())])
        transfer.done.add_done_callback(lambda _: self._drain_again(tag, transfer))
        self.drains.append(transfer)
        if len(self.drains) > _DRAINED_TAGS:
            self.worker.cancel(self.drains.popleft())

    def _drain_again(self, tag: int, finished: Transfer) -> None:
        if finished in self.drains:
            self.drains.remove(finished)
            self.drain(tag)

    def close(self) -> None:
        self.retire()
        while self.drains:
            self.worker.cancel(self.drains.pop())
        if self.owns_worker:
            self.worker.close()


class Channel:
    """One connection's share of a link. Its frames all bear one random tag, and UCX keeps their order."""

    def __init__(self, ucx: LoopUcx, peer: int, peer_fabric: str | None = ""):
        """`peer_fabric` is None for a client of an earlier release, which does not name it."""
        if peer in ucx.failed_paths:
            raise libucp.UcxError(f"an earlier transfer with this peer failed: {ucx.failed_paths[peer]}")
        if peer_fabric in ucx.other_fabrics:
            raise _separate_fabrics(peer_fabric)
        if peer_fabric is None and transports.may_take_dc():  # It would take RC in a small run, and the two never meet.
            raise libucp.UcxError("the client's ibstack is older than the run's, and would choose another transport")
        if peer not in ucx.links:
            ucx.links[peer] = ucx.new_link(peer)
            ucx.links[peer].drain(ucx.links[peer].token)  # for the peer's trial
        link = self._link = ucx.links[peer]
        self._peer_fabric = peer_fabric
        link.users += 1
        self.hello = Hello(link.token, _random_number(), link.ordinal, link.worker.address)
        self._theirs: Hello | None = None
        self._endpoint = _Endpoint()
        self._sent: Transfer | None = None
        self._received: Transfer | None = None
        self._released = False

    def connect(self, theirs: Hello) -> None:
        self._endpoint = self._link.endpoint_to(theirs)
        self._endpoint.users += 1
        self._theirs = theirs
        self._link.drop_unused_endpoints()

    @property
    def needs_trial(self) -> bool:
        if self._released or not self._theirs or self._link.owns_worker:
            return False
        trial = self._endpoint.trial
        return not trial or not trial.done.done() or trial.failed

    async def try_path(self) -> None:
        """Raises UcxError unless the peer's adapter answers. An active port does not say which fabric it is on."""
        if not (self.needs_trial and self._theirs):
            return
        endpoint, link, theirs = self._endpoint, self._link, self._peer_fabric
        if not endpoint.trial:
            endpoint.trial = link.worker.send(endpoint.handle, self._theirs.token, [memoryview(bytearray())])
        looks_separate = theirs and theirs != transports.fabric()
        await asyncio.wait([endpoint.trial.done], timeout=_TRIAL_SECONDS if looks_separate else None)
        if not self.needs_trial:
            return
        link.retire()
        if theirs and looks_separate:
            link.ucx.other_fabrics.add(theirs)
            raise _separate_fabrics(theirs)
        raise libucp.UcxError(f"the peer does not answer over RDMA ({endpoint.trial.done.result()})")

    def lanes(self) -> list[tuple[str, str]]:
        return libucp.lanes(self._endpoint.handle) if self._theirs and not self._released else []

    def send(self, buffers: Sequence[Any]) -> Transfer:
        if self._released or not self._theirs:
            raise libucp.UcxError("the link is closed")
        self._sent = self._link.worker.send(self._endpoint.handle, self._theirs.tag, buffers)
        return self._sent

    def receive(self, buffers: Sequence[Any]) -> Transfer:
        if self._released:
            raise libucp.UcxError("the link is closed")
        self._received = self._link.worker.receive(self.hello.tag, buffers)
        return self._received

    def release(self) -> None:
        if self._released:
            return
        self._released, link = True, self._link
        if any(transfer and transfer.failed for transfer in (self._sent, self._received)):
            link.retire()
        if self._received:
            link.worker.cancel(self._received)
        link.users -= 1
        self._endpoint.users -= 1
        link.drop_unused_endpoints()
        if link.users:
            link.drain(self.hello.tag)
        else:
            link.close()

    def release_soon(self) -> None:
        """Like release(), but safe to call from any thread."""
        loop = self._link.ucx.loop
        if not loop.is_closed():
            loop.call_soon_threadsafe(self.release)
