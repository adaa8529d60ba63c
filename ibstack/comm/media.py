"""Which ways UCX_TLS allows for large frames, and the UCX context for the network."""

import ctypes
import os
import threading
from functools import cache

from ibstack.comm import libucp
from ibstack.core.fabric.ports import best_ports, discover_ports

_SHARED_MEMORY = ("posix", "sysv", "cma", "knem", "xpmem")
_ALIASES = {"all": _SHARED_MEMORY, "sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": ("posix", "sysv", "xpmem")}
_RDMA = ("ib", "rc", "dc", "ud", "srd")
_RC_PEERS_IN_UCX = 256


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
    """Any of them allows the local socket, and cma allows reading a peer's memory."""
    names, negated = _parse(value)
    named = {member for name in names for member in _ALIASES.get(name, (name,))}
    return [name for name in _SHARED_MEMORY if (name in named) != negated]


@cache
def has_network(value: str) -> bool:
    """It does not start UCX."""
    network = network_transports(value)
    return "tcp" in network or bool(network and best_ports(discover_ports()))


_contexts: dict[str, int] = {}
_lock = threading.Lock()


def _forget_after_fork() -> None:
    global _lock
    _contexts.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)


def context() -> int:
    """Made on first use, and shared by all event loops of the process."""
    value = wanted()
    with _lock:
        if value not in _contexts:
            _contexts[value] = _create_context(value)
        return _contexts[value]


def _settings(value: str) -> dict[str, str]:
    """What tls-ucx tells UCX on top of the UCX_* variables, which beat all but what correctness needs."""
    chosen, quiet = network_transports(value), {}
    peers, most = (os.environ.get(name, "") for name in ("UCX_NUM_EPS", "IBSTACK_MOST_RC_PEERS"))
    if "ib" in chosen and peers.isdigit() and most.isdigit() and _RC_PEERS_IN_UCX < int(peers) <= int(most):
        # With no DC, UCX would now take UD, which copies. Without UD it falls back to RC, and would warn of the missing DC.
        chosen, quiet = ["rc", "dc"], {"WARN_INVALID_CONFIG": "n"}
    return quiet | {
        "TLS": ",".join(chosen),
        # The receiver fetches, so no peer ever writes to a buffer that has been given up.
        "RNDV_SCHEME": "get_zcopy",
        # The TLS socket tells of a peer's death, so UCX needs no timer for it.
        "KEEPALIVE_INTERVAL": os.environ.get("UCX_KEEPALIVE_INTERVAL", "inf"),
    }


def _create_context(value: str) -> int:
    ucp, settings = libucp.functions(), _settings(value)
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
