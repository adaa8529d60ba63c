"""Chooses the network interface that a node's Dask processes listen on."""

import fcntl
import socket
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Interface, ip_address, ip_network
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import SYSFS, Port, natural_order
from ibstack.core.files import read_line

_LINK_INFINIBAND = "32"
_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface | None
    is_ipoib: bool = False
    is_up: bool = True

    @property
    def ip(self) -> str:
        return str(self.address.ip) if self.address else ""

    @property
    def obstacle(self) -> str:
        return "is down" if not self.is_up else "" if self.address else "has no IPv4 address"


def list_interfaces(sysfs: Path = SYSFS) -> list[Interface]:
    names = sorted((name for _, name in socket.if_nameindex()), key=natural_order)
    net = sysfs / "class/net"
    return [
        Interface(
            name,
            _address(name),
            is_ipoib=read_line(net / name / "type") == _LINK_INFINIBAND,
            is_up=read_line(net / name / "operstate") not in ("down", "lowerlayerdown"),
        )
        for name in names
    ]


def _address(name: str) -> IPv4Interface | None:
    request = struct.pack("256s", name.encode())
    try:
        with socket.socket() as probe:
            parts = [fcntl.ioctl(probe, call, request)[20:24] for call in (_SIOCGIFADDR, _SIOCGIFNETMASK)]
    except OSError:
        return None
    return IPv4Interface("/".join(map(socket.inet_ntoa, parts)))


def route_source(host: str) -> str:
    """The local address from which `host` is reached. No packet is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return ""


def choose_interface(
    interfaces: Sequence[Interface], ports: Iterable[Port], wanted: str | None = None, routed: str = ""
) -> tuple[Interface, list[str]]:
    """The interface, and notes on better ones that had to be passed over.

    `routed` is the local address that leads to the scheduler: it settles ties, and is the last resort.
    """
    own = {name for port in ports for name in port.interfaces}
    if wanted:
        ranks = [[i for i in interfaces if _matches(i, wanted)]]
    else:
        ranks = [
            sorted((i for i in interfaces if i.is_ipoib), key=lambda i: i.name not in own),
            [i for i in interfaces if i.name in own],
            [i for i in interfaces if i.name.startswith("ib")],
            [i for i in interfaces if routed and i.ip == routed and i.name != "lo"],
            sorted((i for i in interfaces if not i.obstacle), key=lambda i: i.name == "lo"),
        ]
    rejected: dict[str, str] = {}
    for rank in ranks:
        usable = [i for i in rank if not i.obstacle]
        if usable:
            chosen = next((i for i in usable if i.ip == routed and i.name != "lo"), usable[0])
            return chosen, list(rejected.values())
        rejected |= {i.name: f"{i.name} {i.obstacle}" for i in rank}
    others = ", ".join(f"{i.name} ({i.ip})" for i in interfaces if not i.obstacle) or "none"
    raise IbstackError(
        f"no usable interface matches {wanted or 'the node'}: {'; '.join(rejected.values()) or 'there is none'}.",
        f"leave `interface` unset so that each node picks its own. This node has: {others}.",
    )


def _matches(interface: Interface, wanted: str) -> bool:
    try:
        network = ip_network(wanted, strict=False)
    except ValueError:
        return fnmatchcase(interface.name, wanted)
    return bool(interface.ip) and ip_address(interface.ip) in network
