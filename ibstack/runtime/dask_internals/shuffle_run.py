"""The node's shuffle on a worker, in the place of one of Dask's P2P runs.

Graphs, run ids and restarts stay Dask's. Its worker plugin makes, finds and closes these runs as it does its own.
"""

from __future__ import annotations

import asyncio
import errno
import pickle
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Reschedule
from distributed.comm import Comm
from distributed.core import clean_exception, error_message
from distributed.shuffle._core import id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError, P2POutOfDiskError, ShuffleClosedError
from distributed.shuffle._rechunk import ArrayRechunkSpec
from distributed.worker_state_machine import GatherDepSuccessEvent

from ibstack.comm import bulk
from ibstack.comm.tls_socket import release_scratch
from ibstack.runtime.exchange.batches import Layout, decode_entries, encode_entries
from ibstack.runtime.exchange.routing import Parcel, Router
from ibstack.runtime.exchange.store import OutputReader, ShardsLost, ShuffleFiles, Store, map_range

STORE_KEY = "ibstack-store"
FLUSH, FLUSHED = "ibstack-shuffle-flush", "ibstack-shuffle-flushed"
_PUT = "ibstack_shuffle_put"
_RETRY = "distributed.p2p.comm.retry"
_SILENCE_KEY = "distributed.comm.timeouts.tcp"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class NodeShuffleSpec:
    """Stands in for Dask's spec in what the scheduler sends to the workers."""

    dask_spec: Any
    inputs: int
    node_of: dict[str, str]
    """By the addresses of the workers that have outputs."""

    @property
    def id(self) -> str:
        return str(self.dask_spec.id)

    def create_run_on_worker(self, run_id: int, worker_for: dict[Any, str], plugin: Any, **options: Any) -> NodeRun:
        _find_runs_in_the_tasks_thread(plugin)
        return NodeRun(self, run_id, worker_for, plugin.worker)


def _find_runs_in_the_tasks_thread(plugin: Any) -> None:
    """Dask has each task ask the event loop for its run, which costs as much as a small input's shards."""
    stock, active = type(plugin), plugin.shuffle_runs._active_runs

    def healthy(shuffle_id: str) -> NodeRun | None:
        run = active.get(shuffle_id)
        return run if isinstance(run, NodeRun) and not run._exception else None

    def get_shuffle_run(shuffle_id: str, run_id: int) -> Any:
        run = healthy(shuffle_id)
        return run if run and run.run_id == run_id else stock.get_shuffle_run(plugin, shuffle_id, run_id)

    plugin.get_shuffle_run = get_shuffle_run
    plugin.get_or_create_shuffle = lambda shuffle_id: (
        healthy(shuffle_id) or stock.get_or_create_shuffle(plugin, shuffle_id)
    )


def join_store(worker: Any, store: Store) -> None:
    """Call it before the worker starts."""
    worker.ibstack_store = store
    worker.startup_information[STORE_KEY] = lambda _: store.node
    worker.gather_dep = MethodType(_gather_dep, worker)
    worker.handlers[_PUT] = MethodType(_receive, worker)
    worker.stream_handlers[FLUSH] = lambda **run: worker._ongoing_background_tasks.call_soon(_flush, worker, **run)


async def _gather_dep(self: Any, worker: str, to_gather: Collection[Any], total_nbytes: int, **options: Any) -> Any:
    """A barrier's result is its run's id, which this worker knows. Otherwise every worker would connect to the barrier's."""
    plugin = self.plugins.get("shuffle")
    runs = [plugin and plugin.shuffle_runs._active_runs.get(id_from_key(key)) for key in to_gather]
    if all(isinstance(run, NodeRun) and run.transferred for run in runs):
        data: dict[Any, object] = {key: run.run_id for key, run in zip(to_gather, runs, strict=True)}
        return GatherDepSuccessEvent(worker=worker, total_nbytes=total_nbytes, data=data, **options)
    return await type(self).gather_dep(self, worker, to_gather, total_nbytes, **options)


async def _find_run(worker: Any, shuffle_id: str, run_id: int) -> NodeRun:
    run: NodeRun = await worker.plugins["shuffle"].shuffle_runs.get_with_run_id(shuffle_id, run_id)
    return run


async def _receive(worker: Any, comm: Comm, shuffle_id: str, run_id: int, entries: bytes, size: int) -> Any:
    """The parcel's bytes follow this message, and have to be read whatever becomes of them."""
    is_read = False
    try:
        run = await _find_run(worker, shuffle_id, run_id)
        with run.dasks_errors():
            file, position = run.files.reserve(size)
            # Linux does not let an adapter write to the pages of a file on a disk.
            lands = file.is_in_memory and bulk.uses_rdma(comm)
            target = map_range(file.descriptor, position, size) if lands else bulk.spare_buffer(size)
            is_read = True
            await bulk.receive(comm, target)
            file.finish(decode_entries(entries), [] if lands else [target], position)
    except Exception as error:
        if not is_read:
            await bulk.receive(comm, bulk.spare_buffer(size))
        return error_message(error)
    return {"status": "OK"}


async def _flush(worker: Any, shuffle_id: str, run_id: int) -> None:
    error = None
    try:
        await (await _find_run(worker, shuffle_id, run_id)).inputs_done()
    except ShuffleClosedError:
        return  # A worker is leaving, and the scheduler will start the shuffle again.
    except Exception as failure:
        error = pickle.dumps(failure)
    worker.batched_send({"op": FLUSHED, "run_id": run_id, "error": error})


class NodeRun:
    def __init__(self, spec: NodeShuffleSpec, run_id: int, worker_for: dict[Any, str], worker: Any):
        self.id, self.run_id, self.worker_for = spec.id, run_id, worker_for
        self.store: Store = worker.ibstack_store
        self.files = ShuffleFiles(self.store, str(run_id))
        self.closed = self.transferred = False
        self._exception: Exception | None = None
        self._spec, self._worker, self._address, self._loop = spec, worker, worker.address, asyncio.get_running_loop()
        self._layout = Layout(worker_for, spec.node_of)
        self._router = Router(self.store.node, self.files, len(self._layout.outputs), self._send_soon)
        self._peers = _choose_peers(spec.node_of, self._address)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """One parcel at a time goes to a node, so one connection does."""
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._started, self._bytes_sent = time.time(), 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.id}[{self.run_id}]> on {self._address}"

    @cached_property
    def _shards(self) -> Any:
        """Made in a task's thread, since it may import pandas."""
        spec = self._spec.dask_spec
        if isinstance(spec, ArrayRechunkSpec):
            from ibstack.runtime.exchange.arrays import ArrayShards

            return ArrayShards(spec.old, spec.new, self._layout)
        from ibstack.runtime.exchange.frames import FrameShards

        return FrameShards(spec.meta, spec.column, self._layout, self._spec.inputs, drop_column=spec.drop_column)

    def raise_if_closed(self) -> None:
        if self.closed:
            raise self._exception or ShuffleClosedError(f"{self} is closed")

    @contextmanager
    def dasks_errors(self) -> Iterator[None]:
        self.raise_if_closed()
        try:
            yield
        except (OSError, ShardsLost) as error:
            self.raise_if_closed()
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                full = P2POutOfDiskError()
                full.add_note(f"{error.filename or self.store.folder} on node {self.store.node}: {error.strerror}.")
                full.add_note("Hint: set `scratch` to a folder with more room, or use more nodes.")
                raise full from None
            raise

    def add_partition(self, data: Any, partition_id: Any, **options: Any) -> int:
        with self.dasks_errors():
            if self.transferred:
                raise RuntimeError(f"Cannot add more partitions to {self}")
            self._router.route(self._shards.split(data, partition_id))
        return self.run_id

    def _send_soon(self, parcel: Parcel) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._send(parcel), self._loop)

    async def _send(self, parcel: Parcel) -> None:
        """It ends with the run, even if the peer is frozen."""
        sending = asyncio.ensure_future(self._send_with_retries(parcel))
        try:
            await asyncio.wait([sending, self._ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
        error = sending.exception() if sending.done() else None
        self.raise_if_closed()
        if isinstance(error, Exception):
            self.fail(
                error
            )  # The parcel may hold the batches of tasks that have finished, so no retry of one task helps.
            raise error
        self._bytes_sent += sum(map(len, parcel.views))

    async def _send_with_retries(self, parcel: Parcel) -> None:
        async with self._turns[parcel.node]:
            attempt = 0
            while True:
                try:
                    reply = await self._send_once(parcel)
                    break
                except OSError:
                    if attempt >= dask.config.get(f"{_RETRY}.count"):
                        raise
                least, most = (parse_timedelta(dask.config.get(f"{_RETRY}.delay.{end}")) for end in ("min", "max"))
                await asyncio.sleep(min(least * (2**attempt - 1), most))
                attempt += 1
        if reply["status"] != "OK":
            raise clean_exception(**reply)[1] or RuntimeError(reply["exception_text"])

    async def _send_once(self, parcel: Parcel) -> Any:
        peer, size = self._peers[parcel.node], sum(map(len, parcel.views))
        async with bulk.borrowed(self._worker.rpc, peer) as comm:
            run = {"shuffle_id": self.id, "run_id": self.run_id}
            await comm.write({"op": _PUT, **run, "entries": encode_entries(parcel.entries), "size": size})
            await bulk.send(comm, parcel.views)
            return await comm.read()

    async def barrier(self, run_ids: Sequence[int]) -> int:
        self.raise_if_closed()
        consistent = set(run_ids) == {self.run_id}
        await self._worker.scheduler.shuffle_barrier(id=self.id, run_id=self.run_id, consistent=consistent)
        return self.run_id

    async def inputs_done(self) -> None:
        self.raise_if_closed()
        self.transferred = True
        await asyncio.gather(*map(self._send, self._router.last_parcels()))
        for turn in list(self._turns.values()):  # A task that ran twice may still be sending.
            async with turn:
                self.raise_if_closed()
        release_scratch()  # The outputs, and so the peak, are still to come.

    def get_output_partition(self, partition_id: Any, key: Any, **options: Any) -> Any:
        self.raise_if_closed()
        if self.worker_for[partition_id] != self._address:
            asyncio.run_coroutine_threadsafe(self._move_task(key, self.worker_for[partition_id]), self._loop).result()
            raise Reschedule
        if not self.transferred:
            raise RuntimeError(f"An output of {self} was asked for before the barrier")
        try:
            slot = self._layout.places[partition_id][1]
            with closing(OutputReader(self.files, slot, self._shards.least_inputs)) as reader:
                return self._shards.join(reader, partition_id)
        except ShardsLost as error:
            # A worker of this node has ended. The scheduler is about to notice, and to start the shuffle again.
            asyncio.run_coroutine_threadsafe(self._wait_for_restart(), self._loop).result()
            self.raise_if_closed()
            raise P2PConsistencyError(f"{self} has lost shards: {error}") from None

    async def _wait_for_restart(self) -> None:
        await asyncio.wait([self._ended], timeout=parse_timedelta(dask.config.get(_SILENCE_KEY)))

    async def _move_task(self, key: Any, worker: str) -> None:
        """For a task that the scheduler could not place at the barrier."""
        run = {"id": self.id, "run_id": self.run_id}
        reply = await self._worker.scheduler.shuffle_restrict_task(**run, key=key, worker=worker)
        if reply["status"] != "OK":
            raise P2PConsistencyError(reply["exception_text"])

    def heartbeat(self) -> dict[str, Any]:
        """What the dashboard's page of shuffles reads. No shard waits in a buffer."""
        unbuffered = dict.fromkeys(("memory", "memory_limit", "buckets", "avg_size", "avg_duration"), 0)
        written, sent = self.files.bytes_written, self._bytes_sent
        return {
            "disk": unbuffered | {"total": written, "written": written, "read": self.files.bytes_read},
            "comm": unbuffered | {"total": sent, "written": sent, "read": 0},
            "start": self._started,
        }

    def fail(self, exception: Exception) -> None:
        if not self.closed:
            self._exception = exception

    async def close(self) -> None:
        self.closed = True
        with suppress(asyncio.InvalidStateError):
            self._ended.set_result(None)
        self._router.last_parcels()
        await asyncio.to_thread(self.files.close)  # Freeing gigabytes takes the kernel a while.


def _choose_peers(node_of: dict[str, str], address: str) -> dict[str, str]:
    """One worker of each node. The nth of one node talks to the nth of the others, so all get the same share."""
    workers: defaultdict[str, list[str]] = defaultdict(list)
    for worker, node in node_of.items():
        workers[node].append(worker)
    rank = workers[node_of[address]].index(address) if address in node_of else zlib.crc32(address.encode())
    return {node: members[rank % len(members)] for node, members in workers.items()}
