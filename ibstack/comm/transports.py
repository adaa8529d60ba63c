"""Which ways UCX_TLS allows for large frames, and the UCX contexts for them."""

import ctypes
import os
import threading
from functools import cache
from pathlib import Path

from ibstack.comm import gpu_memory, libucp
from ibstack.core.fabric.gpudirect import gpudirect_by
from ibstack.core.fabric.ports import Port, best_ports, discover_ports
from ibstack.core.files import read_line

_SHARED_MEMORY = ("posix", "sysv", "cma", "knem", "xpmem")
_ALIASES = {"all": _SHARED_MEMORY, "sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": ("posix", "sysv", "xpmem")}
_RDMA = ("ib", "rc", "dc", "ud", "srd")
_GPUDIRECT = "GPUDirect"
_FIRST_WITH_BOUNDED_IPC = (1, 21)
_MOST_OPEN_OF_A_PEER = 16


def is_rdma(transport: str) -> bool:
    return transport.startswith(_RDMA)


def wanted() -> str:
    return os.environ.get("UCX_TLS") or "all"


def _parse(value: str) -> tuple[list[str], bool]:
    return [name.strip() for name in value.lstrip("^").split(",")], value.startswith("^")


def network_transports(value: str) -> list[str]:
    """The part of a UCX_TLS value that leaves a node. UCX's own TCP is used only where it is named."""
    names, negated = _parse(value)
    if negated:
        return [] if "ib" in names else ["^tcp", "sm", "self", *names]
    return ["ib"] if "all" in names else [name for name in names if is_rdma(name) or name == "tcp"]


@cache
def shared_memory_transports(value: str) -> list[str]:
    """The shared-memory part of a UCX_TLS value. Any of it allows the Unix socket, and cma allows reading a peer."""
    names, negated = _parse(value)
    named = {member for name in names for member in _ALIASES.get(name, (name,))}
    return [name for name in _SHARED_MEMORY if (name in named) != negated]


@cache
def has_network(value: str) -> bool:
    """Whether this UCX_TLS value gives the process a way to other nodes. Asking does not start UCX."""
    network = network_transports(value)
    return "tcp" in network or bool(network and best_ports(discover_ports()))


@cache
def _own_ports(value: str) -> list[Port]:
    ports = discover_ports() if set(network_transports(value)) - {"tcp"} else []
    named = os.environ.get("UCX_NET_DEVICES", "").split(",")
    return [port for port in ports if port.name in named] or best_ports(ports)


def fabric() -> str:
    """A name for this process's fabric. Two fabrics may share it, and it changes with the subnet manager."""
    ports = _own_ports(wanted())
    return f"{ports[0].kind} {ports[0].subnet}".strip() if ports else ""


def may_take_dc() -> bool:
    return "dc" in network_transports(wanted()) and any(port.may_have_dc for port in _own_ports(wanted()))


def cuda_transports(value: str) -> list[str]:
    names, negated = _parse(value)
    if negated or "all" in names:
        return [] if negated and {"cuda", "cuda_copy"} & set(names) else ["cuda"]
    return [name for name in names if name.startswith(("cuda", "gdr_copy"))]


@cache
def reach_of_gpu_memory(value: str) -> list[str]:
    """Two processes that have one of these in common can fetch it from each other, by GPUDirect RDMA or CUDA IPC.

    Otherwise UCX would copy it in small pieces, which is slower than Dask's one copy to the host.
    """
    reach = [_GPUDIRECT] if has_network(value) and gpudirect_by(os.uname().release) else []
    notices = "network" if has_network(value) else "posix" if "posix" in shared_memory_transports(value) else ""
    if notices and {"cuda", "cuda_ipc"} & set(cuda_transports(value)):
        # UCX opens a peer's shared memory by way of its folder in /proc.
        spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user"))
        reach.append(" ".join([notices, read_line(Path("/proc/sys/kernel/random/boot_id")), *spaces]))
    return reach


_contexts: dict[tuple[str, bool], int] = {}
_lock = threading.Lock()


def _forget_after_fork() -> None:
    global _lock
    _contexts.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)


def context(*, gpu: bool = False) -> int:
    """The process's UCX context, which is made on first use and shared by all event loops."""
    key = wanted(), gpu
    with _lock:
        if key not in _contexts:
            _contexts[key] = _create_context(_settings(wanted()) | (_gpu_settings(wanted()) if gpu else {}))
        return _contexts[key]


def _gpu_settings(value: str) -> dict[str, str]:
    notices = _settings(value)["TLS"] if has_network(value) else "posix"
    settings = {
        "TLS": notices if notices.startswith("^") else ",".join([notices, *cuda_transports(value)]),
        # With no NVLink, UCX would let only the sender copy.
        "CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    }
    if not has_network(value):
        settings["POSIX_ERROR_HANDLING"] = "y"
    return settings | _unless_set(_pool_settings(value))


def _pool_settings(value: str) -> dict[str, str]:
    """Registering GPU memory takes milliseconds, so RMM's pool is registered as a whole, and once."""
    settings = {}
    if libucp.version() >= _FIRST_WITH_BOUNDED_IPC:  # A peer cannot give back memory that is open here.
        settings["CUDA_IPC_CACHE_MAX_REGIONS"] = str(_MOST_OPEN_OF_A_PEER)
    adapter_takes_only_host_memory = has_network(value) and _GPUDIRECT not in reach_of_gpu_memory(value)
    if adapter_takes_only_host_memory or os.environ.get("UCX_RCACHE_ENABLE", "").lower() in ("n", "no", "0"):
        return settings | {"CUDA_COPY_REG_WHOLE_ALLOC": "off"}
    settings["RCACHE_ENABLE"] = "try"
    if gpu_memory.can_be_mapped_whole():
        settings["CUDA_COPY_MAX_REG_RATIO"] = "1.0"
    return settings


def _unless_set(settings: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}


def _settings(value: str) -> dict[str, str]:
    """The settings of a tls-ucx context. UCX_* variables override the defaults, but not what correctness needs."""
    defaults = {
        # Registered memory is pinned, and open to the fabric. With no cache, a buffer is so only while it travels.
        "RCACHE_ENABLE": "n",
        # UCX would then rather copy frames of any size, into buffers of the receiver's that stay pinned.
        "RNDV_THRESH": "64k",
        # The TLS socket tells of a peer's death, so UCX needs no timer for it.
        "KEEPALIVE_INTERVAL": "inf",
    }
    return _unless_set(defaults) | {
        "TLS": ",".join(network_transports(value)),
        # The receiver fetches, so no peer ever writes to a buffer that has been given up.
        "RNDV_SCHEME": "get_zcopy",
    }


def _create_context(settings: dict[str, str]) -> int:
    ucp = libucp.functions()
    config, handle = ctypes.c_void_p(), ctypes.c_void_p()
    libucp.check(ucp.ucp_config_read(None, None, ctypes.byref(config)), "read its settings")
    for name, setting in settings.items():
        libucp.check(ucp.ucp_config_modify(config, name.encode(), setting.encode()), f"set {name}={setting}")
    parameters = libucp.ucp_params_t(
        field_mask=libucp.UCP_PARAM_FIELD_FEATURES | libucp.UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        features=libucp.UCP_FEATURE_TAG | libucp.UCP_FEATURE_WAKEUP,
        mt_workers_shared=1,
    )
    status = ucp.ucp_init_version(*libucp.API_VERSION, ctypes.byref(parameters), config, ctypes.byref(handle))
    ucp.ucp_config_release(config)
    libucp.check(status, f"start with {settings['TLS']}")
    return handle.value or 0
