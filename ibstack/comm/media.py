"""Which medium carries large frames to a peer, and the UCX context for each."""

import ctypes
import os
import re
import threading
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import TypedDict

from ibstack.comm import libucp
from ibstack.core.fabric.ports import best_ports, discover_ports
from ibstack.core.files import read_line

_SHARED_MEMORY = ("posix", "sysv", "cma", "knem", "xpmem")
_ALIASES = {"all": _SHARED_MEMORY, "sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": ("posix", "sysv", "xpmem")}
_RDMA = ("ib", "rc", "dc", "ud", "srd")


class Medium(Enum):
    SAME_CONTAINER = "shared memory"
    """Within one container, where a process may read another's memory."""
    SAME_NODE = "shared memory between containers"
    NETWORK = "network"


class Capabilities(TypedDict):
    """What a peer has to know to choose the medium. The keys are part of the record format."""

    NEAR: str
    """Equal at both ends if they share a container, and empty if this end cannot use that. Likewise FAR, for a node."""
    FAR: str
    NETWORK: bool


NO_CAPABILITIES = Capabilities(NEAR="", FAR="", NETWORK=False)


def is_rdma(transport: str) -> bool:
    return transport.startswith(_RDMA)


def transports(medium: Medium, wanted: str) -> list[str]:
    """The part of a UCX_TLS value that serves one medium. UCX's own TCP is used only where it is named."""
    names = [name.strip() for name in wanted.lstrip("^").split(",")]
    negated = wanted.startswith("^")
    if medium is Medium.NETWORK:
        if negated:
            return [] if "ib" in names else ["^tcp", "sm", "self", *names]
        return ["ib"] if "all" in names else [name for name in names if is_rdma(name) or name == "tcp"]
    named = {member for name in names for member in _ALIASES.get(name, (name,))}
    allowed = [name for name in _SHARED_MEMORY if (name in named) != negated]
    # Containers have user namespaces of their own, and of these only sysv crosses them.
    usable = [
        name for name in allowed if name in (("posix", "sysv", "cma") if medium is Medium.SAME_CONTAINER else ("sysv",))
    ]
    if "posix" in usable and "sysv" in usable:
        usable.remove("sysv")  # a node has only 4,096 of its segments
    return usable if usable != ["cma"] else []


def _wanted() -> str:
    return os.environ.get("UCX_TLS") or "all"


def capabilities() -> Capabilities:
    """It does not start UCX."""
    return _capabilities(_wanted())


@cache
def _capabilities(wanted: str) -> Capabilities:
    node = [read_line(Path("/proc/sys/kernel/random/boot_id")), str(os.getuid()), *_namespaces("ipc", "net")]
    container, network = [*node, *_namespaces("user", "pid", "mnt")], transports(Medium.NETWORK, wanted)
    return {
        "NEAR": " ".join(container) if transports(Medium.SAME_CONTAINER, wanted) else "",
        "FAR": " ".join(node) if transports(Medium.SAME_NODE, wanted) else "",
        "NETWORK": "tcp" in network or bool(network and best_ports(discover_ports())),
    }


def _namespaces(*kinds: str) -> list[str]:
    with suppress(OSError):
        return [str(os.stat(f"/proc/self/ns/{kind}").st_ino) for kind in kinds]
    return []


def choose_medium(ours: Capabilities, theirs: Capabilities) -> Medium | None:
    """Both ends come to the same answer."""
    keys = zip(Medium, ("NEAR", "FAR", "NETWORK"), strict=True)
    return next((medium for medium, key in keys if ours.get(key) and ours.get(key) == theirs.get(key)), None)


_contexts: dict[tuple[Medium, str], int] = {}
_lock = threading.Lock()


def _forget_after_fork() -> None:
    global _lock
    _contexts.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)


def context(medium: Medium) -> int:
    """Made on first use, and shared by all event loops of the process."""
    key = medium, _wanted()
    with _lock:
        if key not in _contexts:
            _contexts[key] = _create_context(*key)
        return _contexts[key]


def _settings(medium: Medium, wanted: str) -> dict[str, str]:
    """What tls-ucx tells UCX on top of the UCX_* variables, which beat all but what correctness needs."""
    chosen = transports(medium, wanted)
    # The receiver fetches, so no peer ever writes to a buffer that has been given up.
    needed = {"TLS": ",".join(chosen), "RNDV_SCHEME": "get_zcopy"}
    # The TLS socket tells of a peer's death, so UCX needs no timer for it.
    tuning = {"KEEPALIVE_INTERVAL": "inf"} | ({"CMA_SEG_SIZE": "8M"} if "cma" in chosen else {})
    if "cma" in chosen:
        # UCX shuns cma under error handling, since a sender cannot take its memory back. The TLS socket tells.
        needed["CMA_MEMORY_INVALIDATE"] = "y"
    if medium is not Medium.NETWORK:
        queue = chosen[0].upper()
        needed |= {"NET_DEVICES": "all", f"{queue}_ERROR_HANDLING": "y"}
        # Each peer has a queue of its own. Beside cma it carries only notices. UCX loses segments of 64K and up.
        sizes = {"FIFO_SIZE": "32", "RX_BUFS_GROW": "48", "SEG_SIZE": "16K" if "cma" in chosen else "63K"}
        tuning |= {f"{queue}_{name}": os.environ.get(f"UCX_MM_{name}", size) for name, size in sizes.items()}
    return {name: os.environ.get(f"UCX_{name}", value) for name, value in tuning.items()} | needed


def _as_before_1_17(name: str) -> str:
    """UCX 1.16 knows a setting by the table that declares it, and not by its transport."""
    return re.sub("^(POSIX|SYSV)_", "MM_", name).replace("CMA_SEG", "SCOPY_SEG").removeprefix("CMA_")


def _create_context(medium: Medium, wanted: str) -> int:
    ucp, settings = libucp.functions(), _settings(medium, wanted)
    if libucp.version() < (1, 17):
        settings = {_as_before_1_17(name): value for name, value in settings.items()}
    config, handle = ctypes.c_void_p(), ctypes.c_void_p()
    libucp.check(ucp.ucp_config_read(None, None, ctypes.byref(config)), "read its settings")
    for name, value in settings.items():
        libucp.check(ucp.ucp_config_modify(config, name.encode(), value.encode()), f"set {name}={value}")
    parameters = libucp.ucp_params_t(
        field_mask=libucp.UCP_PARAM_FIELD_FEATURES | libucp.UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        features=libucp.UCP_FEATURE_TAG | libucp.UCP_FEATURE_WAKEUP,
        mt_workers_shared=1,
    )
    status = ucp.ucp_init_version(*libucp.API_VERSION, ctypes.byref(parameters), config, ctypes.byref(handle))
    ucp.ucp_config_release(config)
    libucp.check(status, f"start with {settings['TLS']}")
    return handle.value or 0
