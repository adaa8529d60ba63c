"""A UCX worker in an asyncio loop. It makes progress when its event descriptor fires, and at no other time."""

from __future__ import annotations

import asyncio
import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ibstack.comm import libucp
from ibstack.comm.gpu_memory import address_of
from ibstack.comm.peer_memory import is_write_protected

_ANY_TAG, _WHOLE_TAG = 0, 2**64 - 1
_TURN_SECONDS = 0.005
# UCX cannot be armed while a peer's queue is full. That passes at once, unless the peer is held up.
_EAGER_SECONDS = 0.002
_SLOWEST_RETRY = 0.05
_CLOSING_TURNS = 1000
_LINGERING_SECONDS = 0.25

_lingering: set[UcxWorker] = set()
"""Closed workers that UCX still points to. They must outlive even their loop."""


class Transfer:
    """Operations that finish together. `done` has their first error, or None."""

    def __init__(self, loop: asyncio.AbstractEventLoop):
        self.done: asyncio.Future[libucp.UcxError | None] = loop.create_future()
        self.requests: set[int] = set()

    def settle(self, error: libucp.UcxError | None = None) -> None:
        if (error or not self.requests) and not self.done.done() and not self.done.get_loop().is_closed():
            self.done.set_result(error)

    @property
    def failed(self) -> bool:
        return self.done.done() and not self.done.cancelled() and self.done.result() is not None

    async def wait(self) -> None:
        if error := await self.done:
            raise error


@dataclass
class _Operation:
    transfer: Transfer
    buffer: Any
    """A memoryview or a GPU array. Held until UCX has let go of it, whatever has become of the caller."""
    is_send: bool


def open_worker(context: int) -> int:
    """Creates the handle for a UcxWorker. This is slow, and may be done in any thread."""
    handle = ctypes.c_void_p()
    parameters = libucp.ucp_worker_params_t(
        libucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE, libucp.UCS_THREAD_MODE_SERIALIZED
    )
    status = libucp.functions().ucp_worker_create(context, ctypes.byref(parameters), ctypes.byref(handle))
    libucp.check(status, "open its transports")
    return handle.value or 0


def _registrable(buffer: Any) -> Any:
    """UCX registers all memory for writing, which the kernel refuses for pages that are only to be read."""
    return memoryview(buffer.tobytes()) if type(buffer) is memoryview and is_write_protected(buffer) else buffer


class UcxWorker:
    def __init__(self, handle: int, loop: asyncio.AbstractEventLoop):
        self._ucp, self._loop = libucp.functions(), loop
        self._operations: dict[int, _Operation] = {}
        self._finished: list[tuple[int, int, int | None]] = []
        self._endpoints: dict[int, Callable[[], None]] = {}
        self._scheduled: asyncio.Handle | None = None
        self._last_progress = 0.0
        self._make_callbacks()

        self._handle: int | None = handle
        descriptor = ctypes.c_int()
        try:
            libucp.check(self._ucp.ucp_worker_get_efd(handle, ctypes.byref(descriptor)), "signal events")
            self.address = self._read_address()
        except libucp.UcxError:
            self._ucp.ucp_worker_destroy(handle)
            raise
        self._descriptor = descriptor.value
        loop.add_reader(self._descriptor, self._turn)
        self._wake()

    @property
    def is_closed(self) -> bool:
        return not self._handle

    def _make_callbacks(self) -> None:
        """The callbacks run inside UCX, so they only record what has finished."""
        note, endpoints = self._finished.append, self._endpoints
        self._on_error = libucp.ErrorCallback(lambda _, endpoint, status: endpoints.get(endpoint, lambda: None)())
        self._on_sent = libucp.SendCallback(lambda request, status, _: note((request, status, None)))
        self._on_received = libucp.ReceiveCallback(
            lambda request, status, info, _: note((request, status, info[0].length if status == 0 else None))
        )
        calls_back, sent = libucp.UCP_OP_ATTR_FIELD_CALLBACK, ctypes.cast(self._on_sent, ctypes.c_void_p)
        self._sending = ctypes.pointer(libucp.ucp_request_param_t(calls_back, cb=sent))
        self._receiving = ctypes.pointer(
            libucp.ucp_request_param_t(
                calls_back | libucp.UCP_OP_ATTR_FLAG_NO_IMM_CMPL, cb=ctypes.cast(self._on_received, ctypes.c_void_p)
            )
        )
        self._closing = ctypes.pointer(
            libucp.ucp_request_param_t(
                calls_back | libucp.UCP_OP_ATTR_FIELD_FLAGS, libucp.UCP_EP_CLOSE_FLAG_FORCE, cb=sent
            )
        )

    def _read_address(self) -> bytes:
        pointer, length = ctypes.c_void_p(), ctypes.c_size_t()
        status = self._ucp.ucp_worker_get_address(self._handle, ctypes.byref(pointer), ctypes.byref(length))
        libucp.check(status, "give its address")
        address = ctypes.string_at(pointer, length.value)
        self._ucp.ucp_worker_release_address(self._handle, pointer)
        return address

    def connect(self, address: bytes, on_failure: Callable[[], None]) -> int:
        parameters = libucp.ucp_ep_params_t(
            libucp.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | libucp.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | libucp.UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address,
            libucp.UCP_ERR_HANDLING_MODE_PEER,
            libucp.ucp_err_handler_t(self._on_error),
        )
        handle = ctypes.c_void_p()
        libucp.check(
            self._ucp.ucp_ep_create(self._handle, ctypes.byref(parameters), ctypes.byref(handle)), "reach the peer"
        )
        endpoint = handle.value or 0
        self._endpoints[endpoint] = on_failure
        self._wake()
        return endpoint

    def disconnect(self, endpoint: int) -> None:
        """Fails the endpoint's unfinished sends."""
        if self._endpoints.pop(endpoint, None):
            self._track(Transfer(self._loop), self._ucp.ucp_ep_close_nbx(endpoint, self._closing), None)
            self._wake()

    def send(self, endpoint: int, tag: int, buffers: Sequence[Any]) -> Transfer:
        """Done when the peer has the data, and no longer depends on this end."""
        transfer = Transfer(self._loop)
        for buffer in map(_registrable, buffers):
            request = self._ucp.ucp_tag_send_nbx(endpoint, address_of(buffer), buffer.nbytes, tag, self._sending)
            self._track(transfer, request, buffer, is_send=True)
        self._track(transfer, self._ucp.ucp_ep_flush_nbx(endpoint, self._sending), None)
        transfer.settle()
        self._turn()
        return transfer

    def receive(self, tag: int, buffers: Sequence[Any]) -> Transfer:
        transfer = Transfer(self._loop)
        for buffer in buffers:
            self._post(transfer, tag, _WHOLE_TAG, buffer)
        self._turn()
        return transfer

    def _post(self, transfer: Transfer, tag: int, mask: int, buffer: Any) -> None:
        request = self._ucp.ucp_tag_recv_nbx(
            self._handle, address_of(buffer), buffer.nbytes, tag, mask, self._receiving
        )
        self._track(transfer, request, buffer)

    def cancel(self, transfer: Transfer) -> None:
        """Receives that have begun run to their end, into buffers that stay held."""
        if self._handle and transfer.requests:
            for request in transfer.requests:
                self._ucp.ucp_request_cancel(self._handle, request)
            self._wake()

    def _track(self, transfer: Transfer, request: int, buffer: Any, *, is_send: bool = False) -> None:
        if request > 0:
            transfer.requests.add(request)
            self._operations[request] = _Operation(transfer, buffer, is_send)
        elif request:
            transfer.settle(libucp.failure(request, "start a transfer"))

    def _wake(self, delay: float = 0) -> None:
        if self._scheduled:
            self._scheduled.cancel()
        if not self._loop.is_closed():
            self._scheduled = self._loop.call_later(delay, self._turn) if delay else self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        if not self._handle:
            return
        start, is_armed = time.monotonic(), False
        while True:
            if self._ucp.ucp_worker_progress(self._handle):
                self._last_progress, is_armed = time.monotonic(), False
                if self._last_progress - start > _TURN_SECONDS:
                    self._wake()
                    break
            elif is_armed:
                if self._scheduled:
                    self._scheduled.cancel()
                    self._scheduled = None
                break
            elif self._ucp.ucp_worker_arm(self._handle) == libucp.UCS_OK:
                is_armed = True  # Look once more: plain verbs raise no event for what finished just before the arming.
            else:
                stalled = start - self._last_progress
                self._wake(min(stalled / 4, _SLOWEST_RETRY) if stalled > _EAGER_SECONDS and self._scheduled else 0)
                break
        self._settle_finished()

    def _settle_finished(self) -> None:
        while self._finished:
            request, status, length = self._finished.pop()
            operation = self._operations.pop(request)
            operation.transfer.requests.discard(request)
            self._ucp.ucp_request_free(request)
            if length is not None and operation.buffer is not None and length != operation.buffer.nbytes:
                status = libucp.UCS_ERR_MESSAGE_TRUNCATED
            operation.transfer.settle(libucp.failure(status, "finish a transfer") if status else None)

    def close(self) -> None:
        if not self._handle:
            return
        for request in self._operations:
            self._ucp.ucp_request_cancel(self._handle, request)
        self._discard_unread()
        for endpoint in list(self._endpoints):
            self.disconnect(endpoint)
        for _ in range(_CLOSING_TURNS):
            busy = self._ucp.ucp_worker_progress(self._handle)
            self._settle_finished()
            if not busy and not self._operations:
                break
        for operation in self._operations.values():
            operation.transfer.settle(libucp.failure(libucp.UCS_ERR_CANCELED, "finish a transfer"))
        # Sends of the same memory share a registration, whatever their worker. A failed one ends only after all the
        # others, and UCX then writes to its worker without raising an event.
        if not any(operation.is_send for operation in self._operations.values()):
            self._destroy()
            return
        _lingering.add(self)
        if not self._loop.is_closed():
            self._loop.call_later(_LINGERING_SECONDS, self.close)

    def _destroy(self) -> None:
        if not self._loop.is_closed():
            self._loop.remove_reader(self._descriptor)
        handle, self._handle = self._handle, None
        for request in self._operations:
            self._ucp.ucp_request_free(request)
        self._ucp.ucp_worker_destroy(handle)
        self._operations.clear()
        _lingering.discard(self)

    def _discard_unread(self) -> None:
        """Receives and drops the messages that nobody has asked for, since UCX would warn of each."""
        info = libucp.ucp_tag_recv_info_t()
        self._ucp.ucp_worker_progress(self._handle)
        while self._ucp.ucp_tag_probe_nb(self._handle, 0, _ANY_TAG, 0, ctypes.byref(info)):
            self._post(Transfer(self._loop), 0, _ANY_TAG, memoryview(bytearray()))
