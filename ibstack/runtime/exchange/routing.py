"""Takes the batches of an input to their nodes: this node's into the store, the others' in parcels to a peer."""

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from ibstack.runtime.exchange.batches import BATCH_BYTES, Batch, Entry, pack
from ibstack.runtime.exchange.store import ShuffleFiles

_PARCELS_AT_ONCE = 3
_SMALL_BYTES = 2**20
_MOST_WAITING_BYTES = 32 * 2**20


class Parcel(NamedTuple):
    node: str
    entries: list[Entry]
    views: list[memoryview]


@dataclass
class _Waiting:
    entries: list[Entry] = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)


def _in_turns(by_node: Mapping[str, Iterator[Batch]], after: str) -> Iterator[tuple[str, Batch]]:
    """Each node starts with its own successor, so that the nodes do not all send to the same one."""
    turns = deque(sorted(by_node, key=lambda node: (node <= after, node)))
    while turns:
        if batch := next(by_node[node := turns.popleft()], None):
            turns.append(node)
            yield node, batch


class Router:
    def __init__(self, node: str, files: ShuffleFiles, nodes: int, send: Callable[[Parcel], Future[None]]):
        self._node, self._files, self._send = node, files, send
        self._small = min(_SMALL_BYTES, _MOST_WAITING_BYTES // nodes)
        self._waiting: dict[str, _Waiting] = {}
        """Small batches, until a node's are worth a message."""
        self._lock = threading.Lock()
        self._spares: list[memoryview] = []
        """Fresh memory costs more to fault in than to fill."""

    def route(self, by_node: Mapping[str, Iterator[Batch]]) -> None:
        """In a task's thread. When it returns, nothing refers to the input any more."""
        under_way: deque[tuple[Future[None], memoryview]] = deque()

        def finish_one() -> None:
            sending, spare = under_way.popleft()
            sending.result()
            self._spares.append(spare)

        for node, batch in _in_turns(by_node, self._node):
            spare = self._take_spare(batch.size)
            if parcel := self._place(node, batch, pack(batch.pieces, spare)):
                under_way.append((self._send(parcel), spare))
            else:
                self._spares.append(spare)
            if len(under_way) == _PARCELS_AT_ONCE:
                finish_one()
        while under_way:
            finish_one()

    def _take_spare(self, size: int) -> memoryview:
        with self._lock:
            spare = self._spares.pop() if self._spares else None
        if spare and len(spare) >= size:
            return spare
        return memoryview(mmap.mmap(-1, size + BATCH_BYTES, flags=mmap.MAP_PRIVATE))

    def _place(self, node: str, batch: Batch, views: list[memoryview]) -> Parcel | None:
        """Returns what is to be sent now."""
        if node == self._node:
            self._files.append([batch.entry], views)
            return None
        if batch.size >= self._small:
            return Parcel(node, [batch.entry], views)
        with self._lock:
            waiting = self._waiting.setdefault(node, _Waiting())
            waiting.entries.append(batch.entry._replace(position=len(waiting.data)))
            for view in views:
                waiting.data += view
            return self._parcel_for(node) if len(waiting.data) >= self._small else None

    def _parcel_for(self, node: str) -> Parcel:
        waiting = self._waiting.pop(node)
        return Parcel(node, waiting.entries, [memoryview(waiting.data)])

    def last_parcels(self) -> list[Parcel]:
        with self._lock:
            self._spares.clear()
            return [self._parcel_for(node) for node in list(self._waiting)]
