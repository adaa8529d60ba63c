"""libucp's C interface, as far as tls-ucx needs it. Structs end at the last field used: UCX reads by field mask."""

import ctypes
import os
from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_int,
    c_int8,
    c_size_t,
    c_ssize_t,
    c_uint,
    c_uint32,
    c_uint64,
    c_void_p,
)
from functools import cache
from typing import Any

from ibstack.core.fabric.load_time_variables import load_variables
from ibstack.core.libraries import load_library

# The oldest interface that is asked for.
API_VERSION = (1, 16)

UCS_OK = 0
UCS_INPROGRESS = 1
UCS_ERR_BUSY = -15
UCS_ERR_CANCELED = -16
UCS_ERR_MESSAGE_TRUNCATED = -9
UCS_ERR_LAST = -100
UCS_THREAD_MODE_SERIALIZED = 1
UCP_PARAM_FIELD_FEATURES = 1 << 0
UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5
UCP_FEATURE_TAG = 1 << 0
UCP_FEATURE_WAKEUP = 1 << 4
UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0
UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0
UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1
UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2
UCP_ERR_HANDLING_MODE_PEER = 1
UCP_EP_CLOSE_FLAG_FORCE = 1 << 0
UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3
UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1
UCP_OP_ATTR_FIELD_FLAGS = 1 << 4
UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16
UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2
UCS_MEMORY_TYPE_CUDA = 1
UCP_ENTITY_NAME_MAX = 32
_MOST_LANES = 64


class ucp_params_t(Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("features", c_uint64),
        ("request_size", c_size_t),
        ("request_init", c_void_p),
        ("request_cleanup", c_void_p),
        ("tag_sender_mask", c_uint64),
        ("mt_workers_shared", c_int),
    )


class ucp_context_attr_t(Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("request_size", c_size_t),
        ("thread_mode", c_int),
        ("memory_types", c_uint64),
    )


class ucp_worker_params_t(Structure):
    _fields_ = (("field_mask", c_uint64), ("thread_mode", c_int))


class ucp_tag_recv_info_t(Structure):
    _fields_ = (("sender_tag", c_uint64), ("length", c_size_t))


ErrorCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)
SendCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int8, c_void_p)
ReceiveCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int8, POINTER(ucp_tag_recv_info_t), c_void_p)


class ucp_err_handler_t(Structure):
    _fields_ = (("cb", ErrorCallback), ("arg", c_void_p))


class ucp_ep_params_t(Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_char_p),
        ("err_mode", c_int),
        ("err_handler", ucp_err_handler_t),
    )


class ucp_request_param_t(Structure):
    _fields_ = (
        ("op_attr_mask", c_uint32),
        ("flags", c_uint32),
        ("request", c_void_p),
        ("cb", c_void_p),
        ("datatype", c_uint64),
        ("user_data", c_void_p),
    )


class ucp_transport_entry_t(Structure):
    _fields_ = (("transport_name", c_char_p), ("device_name", c_char_p))


class ucp_transports_t(Structure):
    _fields_ = (("entries", POINTER(ucp_transport_entry_t)), ("num_entries", c_uint), ("entry_size", c_size_t))


class ucp_ep_attr_t(Structure):
    _fields_ = (
        ("field_mask", c_uint64),
        ("name", c_char * UCP_ENTITY_NAME_MAX),
        ("local_sockaddr", c_uint64 * 16),
        ("remote_sockaddr", c_uint64 * 16),
        ("transports", ucp_transports_t),
    )


class UcxError(OSError):
    pass


_P = c_void_p
# A ucs_status_ptr_t is read as a signed number: negative is a status, positive a request.
_QUICK: dict[str, tuple[Any, ...]] = {
    "ucp_get_version_string": (c_char_p,),
    "ucp_config_read": (c_int8, c_char_p, c_char_p, _P),
    "ucp_config_modify": (c_int8, _P, c_char_p, c_char_p),
    "ucp_config_release": (None, _P),
    "ucp_context_query": (c_int8, _P, _P),
    "ucp_worker_get_address": (c_int8, _P, _P, _P),
    "ucp_worker_release_address": (None, _P, _P),
    "ucp_worker_get_efd": (c_int8, _P, _P),
    "ucp_worker_arm": (c_int8, _P),
    "ucp_ep_query": (c_int8, _P, _P),
    "ucp_ep_flush_nbx": (c_ssize_t, _P, _P),
    "ucp_tag_probe_nb": (_P, _P, c_uint64, c_uint64, c_int, _P),
    "ucp_request_cancel": (None, _P, _P),
    "ucp_request_free": (None, _P),
    "ucs_status_string": (c_char_p, c_int8),
}
_SLOW: dict[str, tuple[Any, ...]] = {
    "ucp_init_version": (c_int8, c_uint, c_uint, _P, _P, _P),
    "ucp_cleanup": (None, _P),
    "ucp_worker_create": (c_int8, _P, _P, _P),
    "ucp_worker_destroy": (None, _P),
    "ucp_worker_progress": (c_uint, _P),
    "ucp_ep_create": (c_int8, _P, _P, _P),
    "ucp_ep_close_nbx": (c_ssize_t, _P, _P),
    "ucp_tag_send_nbx": (c_ssize_t, _P, _P, c_size_t, c_uint64, _P),
    "ucp_tag_recv_nbx": (c_ssize_t, _P, _P, c_size_t, c_uint64, c_uint64, _P),
}


@cache
def functions() -> Any:
    """Calls that may copy, register or lock release the GIL. The others keep it: getting it back can take 5 ms."""
    for name, value in load_variables("tls-ucx").items():
        os.environ.setdefault(name, value)
    try:
        releasing = load_library("libucp.so.0")
    except OSError as error:
        raise UcxError(f"UCX does not load: {error}") from error
    keeping = ctypes.PyDLL(releasing._name, handle=releasing._handle)  # noqa: SLF001  (ctypes documents both)
    table = type("libucp", (), {})()
    for library, signatures in ((keeping, _QUICK), (releasing, _SLOW)):
        for name, (result, *arguments) in signatures.items():
            function = library[name]
            function.restype, function.argtypes = result, arguments
            setattr(table, name, function)
    return table


def version() -> tuple[int, int]:
    major, minor = functions().ucp_get_version_string().split(b".")[:2]
    return int(major), int(minor)


def failure(status: int, action: str) -> UcxError:
    return UcxError(f"UCX could not {action}: {functions().ucs_status_string(status).decode()}")


def check(status: int, action: str) -> None:
    if status < 0:
        raise failure(status, action)


def knows_gpu_memory(context: int) -> bool:
    attributes = ucp_context_attr_t(field_mask=UCP_ATTR_FIELD_MEMORY_TYPES)
    check(functions().ucp_context_query(context, ctypes.byref(attributes)), "describe itself")
    return bool(attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1)


def lanes(endpoint: int) -> list[tuple[str, str]]:
    """The transports and devices that UCX has chosen for an endpoint."""
    entries = (ucp_transport_entry_t * _MOST_LANES)()
    attributes = ucp_ep_attr_t(field_mask=UCP_EP_ATTR_FIELD_TRANSPORTS)
    attributes.transports = ucp_transports_t(entries, _MOST_LANES, ctypes.sizeof(ucp_transport_entry_t))
    check(functions().ucp_ep_query(endpoint, ctypes.byref(attributes)), "describe an endpoint")
    used = entries[: attributes.transports.num_entries]
    return [(entry.transport_name.decode(), entry.device_name.decode()) for entry in used]


_PyBuffer = c_void_p * 16
_get_buffer = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, _P, c_int)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, _P)(("PyBuffer_Release", ctypes.pythonapi))


def address_of(view: memoryview) -> int:
    """The address is valid while the view lives. ctypes' own from_buffer refuses read-only memory."""
    record = _PyBuffer()
    _get_buffer(view, record, 0)
    address: int = record[0] or 0
    _release_buffer(record)
    return address
