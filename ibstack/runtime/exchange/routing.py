"""Takes the batches of an input to their nodes: this node's into the store, the others' in parcels to a peer."""

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ibstack.runtime.exchange.batches import BATCH_BYTES, Batch, Entry, copy_piece, pack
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
    spare: memoryview
    entries: list[Entry] = field(default_factory=list)
    size: int = 0

    def add(self, batch: Batch) -> None:
        self.entries.append(batch.entry._replace(position=self.size))
        for piece in batch.pieces:
            self.size = copy_piece(piece, self.spare, self.size)

    def parcel(self, node: str) -> Parcel:
        return Parcel(node, self.entries, [self.spare[: self.size]])


def _in_turns(by_node: Mapping[str, Iterator[Batch]], after: str) -> Iterator[tuple[str, Batch]]:
    """Each node starts with its own successor, so that the nodes do not all send to the same one."""
    turns = deque(sorted(by_node, key=lambda node: (node <= after, node)))
    while turns:
        if batch := next(by_node[node := turns.popleft()], None):
            turns.append(node)
            yield node, batch


def _take(spares: list[memoryview], size: int) -> memoryview:
    """Any thread may call it. Only the pages that are filled take memory."""
    with suppress(IndexError):
        if len(spare := spares.pop()) >= size:
            return spare
    return memoryview(mmap.mmap(-1, size + BATCH_BYTES, flags=mmap.MAP_PRIVATE))


class Router:
    def __init__(self, node: str, files: ShuffleFiles, nodes: int, send: Callable[[Parcel], Future[None]]):
        self._node, self._files, self._send = node, files, send
        self._small = min(_SMALL_BYTES, _MOST_WAITING_BYTES // nodes)
        self._waiting: dict[str, _Waiting] = {}
        """Small batches, until a node's are worth a message."""
        self._lock = threading.Lock()
        self._spares: list[memoryview] = []
        """Fresh memory costs more to fault in than to fill."""
        self._small_spares: list[memoryview] = []
        """For waiting batches. There is one for each node, so none may have held a large batch."""

    def route(self, by_node: Mapping[str, Iterator[Batch]]) -> None:
        """In a task's thread. When it returns, nothing refers to the input any more."""
        under_way: deque[tuple[Future[None], memoryview, list[memoryview]]] = deque()

        def finish_one() -> None:
            sending, spare, spares = under_way.popleft()
            sending.result()
            spares.append(spare)

        for node, batch in _in_turns(by_node, self._node):
            if node == self._node:
                self._files.append([batch.entry], pack(batch.pieces, spare := _take(self._spares, batch.size)))
                self._spares.append(spare)
            elif batch.size >= self._small:
                views = pack(batch.pieces, spare := _take(self._spares, batch.size))
                under_way.append((self._send(Parcel(node, [batch.entry], views)), spare, self._spares))
            elif full := self._add_to_waiting(node, batch):
                under_way.append((self._send(full.parcel(node)), full.spare, self._small_spares))
            if len(under_way) == _PARCELS_AT_ONCE:
                finish_one()
        while under_way:
            finish_one()

    def _add_to_waiting(self, node: str, batch: Batch) -> _Waiting | None:
        """Returns the node's batches once they are worth a message."""
        with self._lock:
            if not (waiting := self._waiting.get(node)):
                waiting = self._waiting[node] = _Waiting(_take(self._small_spares, 2 * self._small))
            waiting.add(batch)
            return self._waiting.pop(node) if waiting.size >= self._small else None

    def last_parcels(self) -> list[Parcel]:
        with self._lock:
            self._spares.clear()
            self._small_spares.clear()
            return [self._waiting.pop(node).parcel(node) for node in list(self._waiting)]
