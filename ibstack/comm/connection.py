"""A tls-ucx connection between nodes or GPUs: a Dask TLS connection whose large frames go over UCX.

Each end greets the other with its UCX address when one of them first has a large frame. write() never waits for the
peer, as on tcp://: messages that have to wait for a greeting or for UCX are queued, and keep their order.
"""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Collection, Coroutine, Generator, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from ssl import SSLError
from typing import Any, NoReturn

from distributed.comm.core import CommClosedError, FatalCommClosedError
from distributed.comm.tcp import TLS, convert_stream_closed_error
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview
from tornado import gen
from tornado.iostream import StreamClosedError

from ibstack.comm import gpu_memory, traffic, transports, wire_format
from ibstack.comm.endpoints import Channel, current_ucx
from ibstack.comm.fork_safe_sockets import has_hung_up, keep_from_children
from ibstack.comm.libucp import UcxError
from ibstack.comm.messages import (
    HANDSHAKE_KEY,
    BulkPolicy,
    Frames,
    Route,
    configured_policy,
    fill,
    frames_of,
    message_of,
    size_on_the_wire,
)
from ibstack.comm.tls_streams import unread, write_pieces
from ibstack.comm.ucx_worker import Transfer

logger = logging.getLogger(__name__)
_FAREWELL = wire_format.control_record(wire_format.FAREWELL, b"")
# A message is copied into one piece up to this size, and somewhat more for each frame that would be a send of its own.
_JOINED_BYTES, _JOINED_FOR_A_FRAME = 2**15, 2**14
# Frames that the sender has seen through are at most in this end's own queue.
_QUEUED_SECONDS = 30


@cache
def _warn_once(reason: str) -> None:
    logger.warning("Large frames go over TLS, because %s.", reason)


def _on_stream_closed(reference: weakref.ref[TlsUcx]) -> None:
    if comm := reference():
        comm.lose_peer()


class TlsUcx(TLS):
    stream: Any
    _is_closing = False
    _channel: Channel | None = None
    _target: memoryview | None = None
    """Where the next message's frames are to land."""
    policy: BulkPolicy | None = None
    """That of a client's run. Other connections go by Dask's configuration."""

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.stream.set_close_callback(partial(_on_stream_closed, weakref.ref(self)))
        keep_from_children(self.stream)
        self.speaks_records = self._is_within_node = False
        self._is_required = False
        self._shares_network = self._shares_gpu = False
        self._obstacle, self._refusal = "the peer speaks only TLS", ""
        self._threshold: int | None = None
        self._has_greeted = False
        self._greeting_heard = asyncio.Event()
        self._turn_to_read = asyncio.Lock()
        self._is_receiving = False
        self._next_prefix = b""
        self._peer_lost: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._inbox: deque[Frames] = deque()
        self._outbox: deque[tuple[Frames, list[int]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._sender: asyncio.Task[None] | None = None

    def handshake_info(self) -> dict[str, Any]:
        may_use_ucx = (self.policy or configured_policy()).may_use_ucx
        has_network = may_use_ucx and transports.has_network(transports.wanted())
        ours: dict[str, object] = {"format": wire_format.FORMAT, "station": current_ucx().name, "NETWORK": has_network}
        if has_network:
            ours["FABRIC"] = transports.fabric()
        # A scheduler passes frames on as they are, perhaps to a process with no GPU.
        if self.deserialize and current_ucx().takes_gpu_memory and may_use_ucx:
            ours["GPU"] = transports.reach_of_gpu_memory(transports.wanted())
        return super().handshake_info() | {HANDSHAKE_KEY: ours}

    def handshake_configuration(self, local: dict[str, Any], remote: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        ours, theirs = local[HANDSHAKE_KEY], remote.get(HANDSHAKE_KEY, {})
        if theirs.get("format") == wire_format.FORMAT:
            self.speaks_records, self._is_within_node = True, self.same_host
            self._shares_network = bool(ours["NETWORK"] and theirs.get("NETWORK"))
            self._shares_gpu = not set(ours.get("GPU", ())).isdisjoint(theirs.get("GPU", ()))
            self._obstacle = "" if self._shares_network else "the two ends share neither memory nor RDMA"
            policy = self.policy or configured_policy()
            self._is_required, self._threshold = policy.needs_rdma, policy.threshold
        return dict(super().handshake_configuration(local, remote))

    def route(self) -> Route:
        medium = "over TLS" if self._obstacle else "network"
        return Route(medium, self._channel.lanes() if self._channel else [], self._obstacle)

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> Any:
        if not self.speaks_records:
            return await super().write(msg, serializers, on_error)
        if self.stream is None or self._is_closing:
            raise CommClosedError()
        if self._shares_gpu and serializers is None and self._station not in current_ucx().failed_paths:
            serializers = gpu_memory.SERIALIZERS
        frames, sizes = await frames_of(self, msg, serializers, on_error)
        self.write_frames(frames, sizes)
        return size_on_the_wire(sizes)

    def write_frames(self, frames: Frames, sizes: list[int]) -> None:
        try:
            if self._outbox or self._on_gpu(frames) or self._for_ucx(frames, sizes):
                self._open_stream()
                self._outbox.append((frames, sizes))
                if len(self._outbox) == 1:
                    is_ready = self._channel and not self._channel.needs_trial and self._greeting_heard.is_set()
                    begun = self._begin_first() if is_ready and not self._on_gpu(frames) else None
                    self._sender = self._in_background(self._send_queued(begun))
            else:
                record, apart, _ = wire_format.encode(frames, sizes, ())
                self._put(record, apart)
        except BaseException as error:
            self._fail(error)

    @property
    def may_use_network(self) -> bool:
        return not self._obstacle

    @property
    def _station(self) -> int:
        return int(self.remote_info[HANDSHAKE_KEY]["station"])

    def _on_gpu(self, frames: Frames) -> Collection[int]:
        return {index for index, frame in enumerate(frames) if gpu_memory.is_on_gpu(frame)} if self._shares_gpu else ()

    def _for_ucx(self, frames: Frames, sizes: list[int]) -> Collection[int]:
        if not self._obstacle:
            return wire_format.bulk_of(frames, sizes, self._threshold)
        if max(sizes) >= (self._threshold or wire_format.DEFAULT_THRESHOLD):
            if self._is_required:
                raise FatalCommClosedError(f"RDMA is required for {self.peer_address}, but {self._obstacle}")
            if self._shares_network:
                _warn_once(self._obstacle)
        return ()

    def _open_stream(self) -> Any:
        if self.stream is None or self.stream.closed():
            raise StreamClosedError(self.stream and self.stream.error)
        return self.stream

    def _put(self, record: bytes, frames: Iterable[Any] = ()) -> None:
        stream, views = self._open_stream(), [ensure_memoryview(frame) for frame in frames]
        if views and len(record) + sum(map(len, views)) < _JOINED_BYTES + len(views) * _JOINED_FOR_A_FRAME:
            record, views = b"".join([record, *views]), []
        write_pieces(stream, (record, *views))
        self._count(len(record) + sum(map(len, views)), traffic.TCP)

    def _count(self, size: int, between_nodes: str) -> None:
        traffic.sent[traffic.WITHIN_NODES if self._is_within_node else between_nodes] += size

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if not self._closed and not isinstance(error, StreamClosedError):
                logger.warning("Closing the connection to %s: %s", self.peer_address, error)
            self._note_failed_path(error)
            super().abort()
            self.lose_peer()

    async def _send_queued(self, begun: Transfer | None) -> None:
        if begun:
            await begun.wait()
            self._outbox.popleft()
        while self._outbox:
            if on_gpu := self._on_gpu(self._outbox[0][0]):
                await asyncio.to_thread(gpu_memory.wait_for_gpu)
            if not self._greeting_heard.is_set() and (on_gpu or self._for_ucx(*self._outbox[0])):
                await current_ucx().start()
                self._greet()
                self._in_background(self._read_ahead(until=self._greeting_heard))
                await self._greeting_heard.wait()
            if self._channel and self._channel.needs_trial and not self._refusal:
                try:
                    await self._channel.try_path()
                except UcxError as error:
                    self._note_failed_path(error)
                    self._give_up_ucx(str(error))
            if on_gpu and self._refusal:  # Dask tries again, and its data then goes through host memory.
                raise UcxError(self._refusal)
            if transfer := self._begin_first():
                await transfer.wait()
            self._outbox.popleft()

    def _begin_first(self) -> Transfer | None:
        """Sends the first queued message. Returns the transfer of its large frames, if UCX carries any."""
        frames, sizes = self._outbox[0]
        record, apart, large = wire_format.encode(frames, sizes, self._for_ucx(frames, sizes), self._on_gpu(frames))
        self._put(record, apart)  # first, so that the peer reads it while UCX sets out
        buffers = [frame if gpu_memory.is_on_gpu(frame) else ensure_memoryview(frame) for frame in large]
        self._count(sum(buffer.nbytes for buffer in buffers), traffic.RDMA)
        return self._channel.send(buffers) if buffers and self._channel else None

    def _greet(self) -> None:
        if self._has_greeted or self._closed or not (self._shares_network or self._shares_gpu):
            return
        self._has_greeted = True
        try:
            fabric = self.remote_info[HANDSHAKE_KEY].get("FABRIC") if self._shares_network else ""
            self._channel = Channel(current_ucx(), self._station, fabric)
        except UcxError as error:
            self._give_up_ucx(str(error))
            self._put(wire_format.control_record(wire_format.REFUSAL, str(error).encode()))
        else:
            weakref.finalize(self, self._channel.release_soon).atexit = False
            self._put(self._channel.hello.encode())

    def _give_up_ucx(self, reason: str) -> None:
        self._refusal = self._refusal or reason
        self._obstacle = self._obstacle or reason

    def _hear_greeting(self, kind: bytes, body: memoryview) -> None:
        if self._greeting_heard.is_set():
            raise wire_format.BadRecord("a second greeting")
        self._greet()
        if kind == wire_format.REFUSAL:
            self._give_up_ucx(f"at the peer {bytes(body).decode(errors='replace')}")
        elif self._channel and not self._closed:
            try:
                self._channel.connect(wire_format.Hello.decode(body))
            except UcxError as error:
                self._give_up_ucx(str(error))
        self._greeting_heard.set()

    async def read(self, deserializers: Any = None) -> Any:
        if not self.speaks_records:
            return await super().read(deserializers)
        return await message_of(self, await self._next_frames(), deserializers)

    async def read_into(self, target: memoryview) -> None:
        """The counterpart of write_frames(). The frames fill `target`, end to end."""
        self._target = target
        try:
            fill(target, await self._next_frames())
        finally:
            self._target = None

    async def _next_frames(self) -> Frames:
        try:
            if not self._inbox:
                async with self._turn_to_read:
                    while not self._inbox:
                        await self._read_record()
        except BaseException as error:
            # A cancelled read leaves the stream in the middle of a record.
            self._fail(error)
        return self._inbox.popleft()

    async def _read_ahead(self, until: asyncio.Event) -> None:
        """For when the owner may not be reading, and this end has to hear from the peer."""
        while not until.is_set():
            async with self._turn_to_read:
                if not until.is_set():
                    await self._read_record()

    async def _read_record(self) -> None:
        stream = self.stream
        if stream is None:
            raise CommClosedError()
        prefix, self._next_prefix = self._next_prefix or await stream.read_bytes(wire_format.PREFIX.size), b""
        kind, count, size = wire_format.parse_prefix(prefix)
        if kind == wire_format.FAREWELL:
            raise StreamClosedError()
        await stream.read_into(body := host_array(size))
        if kind != wire_format.MESSAGE:
            if self._shares_network or self._shares_gpu:
                await current_ucx().start()
            self._hear_greeting(kind, body)
            return
        frames, awaited = wire_format.parse_body(count, body)
        if awaited:
            await self._read_awaited(stream, frames, awaited)
        self._inbox.append(frames)

    def _make_room(self, frames: Frames, awaited: list[tuple[int, int, int]]) -> None:
        """Gives each frame that is yet to come its buffer."""
        sizes = [len(frame) for frame in frames]
        for index, _, size in awaited:
            sizes[index] = size
        starts = list(accumulate(sizes, initial=0))
        target, self._target = self._target, None
        for index, place, size in awaited:
            if place == wire_format.ON_GPU:
                frames[index] = gpu_memory.allocate(size)
            elif target is not None and len(target) == starts[-1]:
                frames[index] = target[starts[index] : starts[index + 1]]
            else:
                frames[index] = current_ucx().buffers.take(size)

    async def _read_awaited(self, stream: Any, frames: Frames, awaited: list[tuple[int, int, int]]) -> None:
        self._is_receiving = True
        try:
            if not self._shares_gpu and any(place == wire_format.ON_GPU for _, place, _ in awaited):
                raise wire_format.BadRecord("GPU memory between ends that share none")
            self._make_room(frames, awaited)
            transfer = await self._begin_receiving(
                frames, [entry for entry in awaited if entry[1] != wire_format.APART]
            )
            for index, place, _ in awaited:
                if place == wire_format.APART:
                    await stream.read_into(frames[index])
            if transfer:
                await self._await_frames(stream, transfer)
        finally:
            self._is_receiving = False
        if self._closed:
            self.lose_peer()

    async def _begin_receiving(self, frames: Frames, large: list[tuple[int, int, int]]) -> Transfer | None:
        if not large:
            return None
        on_gpu = any(place == wire_format.ON_GPU for _, place, _ in large)
        if not self._channel:
            raise wire_format.BadRecord("frames for UCX before a greeting")
        if on_gpu:  # A pool hands out memory that a kernel may still be using.
            await asyncio.to_thread(gpu_memory.wait_for_gpu)
        buffers = [frames[index] for index, _, size in large if size]
        return self._channel.receive(buffers) if buffers else None

    async def _await_frames(self, stream: Any, transfer: Transfer) -> None:
        if not transfer.done.done():
            await asyncio.wait([transfer.done, self._peer_lost], return_when=asyncio.FIRST_COMPLETED)
        # A peer that gives up closes its socket before it frees the frames. One that saw them through writes on.
        if stream.closed() or has_hung_up(stream.socket):
            self._next_prefix = await stream.read_bytes(wire_format.PREFIX.size)
            await asyncio.wait([transfer.done], timeout=_QUEUED_SECONDS)
        if not transfer.done.done() or transfer.failed:
            raise (transfer.failed and transfer.done.result()) or UcxError("the peer's frames never came")

    def lose_peer(self) -> None:
        """What has arrived in full can still be read."""
        self._closed = True
        self._outbox.clear()
        if not self._peer_lost.done() and not self._peer_lost.get_loop().is_closed():
            self._peer_lost.set_result(None)
        if self._sender:
            self._sender.cancel()
        if self._channel and not self._is_receiving:
            self._channel.release_soon()

    def _note_failed_path(self, error: BaseException) -> None:
        """A peer that dies or gives up closes its socket first. Otherwise it is the fabric, and Dask's retry goes over TLS."""
        is_alive = self.stream and not self.stream.closed() and not has_hung_up(self.stream.socket)
        if isinstance(error, UcxError) and is_alive and not self._is_required:
            current_ucx().failed_paths[self._station] = str(error)

    def _fail(self, error: BaseException) -> NoReturn:
        self._note_failed_path(error)
        self.abort()
        if isinstance(error, StreamClosedError | SSLError):
            convert_stream_closed_error(self, error)
        if isinstance(error, UcxError | wire_format.BadRecord):
            raise CommClosedError(f"in {self}: {error!r}") from error
        raise error

    @gen.coroutine
    def close(self) -> Generator[Any, Any, None]:  # type: ignore[override]
        if self._outbox and self._sender:
            self._is_closing = True
            # Reading on notices the peer's end, and frees a peer that is waiting to close too.
            self._in_background(self._read_ahead(until=asyncio.Event()))
            yield asyncio.ensure_future(asyncio.wait([self._sender]))
        try:
            if self._channel and not self._closed:
                with suppress(StreamClosedError):
                    self._put(_FAREWELL)
            yield super().close()
        finally:
            self.abort()

    def closed(self) -> bool:
        # Tornado stops watching an idle socket once a byte is unread, and so would miss the end that follows.
        is_idle = self._channel and self.stream and not self._inbox and not self._turn_to_read.locked()
        if is_idle and unread(self.stream) == _FAREWELL:
            self.abort()
        return self._closed or self._is_closing

    def abort(self) -> None:
        super().abort()
        self._is_receiving = False
        self._inbox.clear()
        for task in self._tasks:
            if not task.get_loop().is_closed():
                task.cancel()
        self._sender = None
        self.lose_peer()
