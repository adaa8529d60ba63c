"""A node's RDMA ports, read from sysfs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.files import read_line

SYSFS = Path("/sys")
_USABLE = ("InfiniBand", "RoCE")


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    kind: str
    state: str
    rate: float
    """Gb/s."""
    interfaces: tuple[str, ...]
    cpus: frozenset[int]
    """The cores near it; empty if the kernel does not say."""
    path: Path
    subnet: str = ""
    """An InfiniBand port's prefix and subnet manager. Ports that differ in it are on separate fabrics."""
    driver: str = ""

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def may_have_dc(self) -> bool:
        return self.driver.startswith("mlx5") or self.device.startswith("mlx5")

    @property
    def obstacle(self) -> str:
        if self.kind not in _USABLE:
            return f"{self.kind} is not supported by UCX here"
        return "" if self.state == "ACTIVE" else f"the port is {self.state.lower()}"

    def packets(self) -> int | None:
        """How many the port has sent and received. Each driver keeps the count somewhere else."""
        for folder, names in (
            ("counters_ext", ("port_unicast_xmit_packets", "port_unicast_rcv_packets")),
            ("counters", ("port_xmit_packets", "port_rcv_packets")),
            ("hw_counters", ("sent_pkts", "rcvd_pkts")),
        ):
            counts = [read_line(self.path / folder / name) for name in names]
            if all(count.isdigit() for count in counts):
                return sum(map(int, counts))
        return None


def parse_cpu_list(text: str) -> frozenset[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def natural_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def discover_ports(sysfs: Path = SYSFS) -> list[Port]:
    paths = [path for path in sysfs.glob("class/infiniband/*/ports/*") if path.name.isdigit()]
    return sorted(map(_read_port, paths), key=lambda port: natural_order(port.name))


def _read_port(path: Path) -> Port:
    device, layer = path.parent.parent, read_line(path / "link_layer")
    rate = re.match(r"\d+(\.\d+)?", read_line(path / "rate"))
    # RoCE names its interface with the first address; an IPoIB interface hangs on the PCI device.
    interfaces = [read_line(path / "gid_attrs/ndevs/0"), read_line(device / "parent")]
    interfaces += [
        net.name
        for net in sorted(device.glob("device/net/*"))
        if read_line(net / "dev_port") in ("", str(int(path.name) - 1))
    ]
    return Port(
        device=device.name,
        number=int(path.name),
        kind=_kind(device, layer),
        state=read_line(path / "state").rpartition(" ")[2] or "UNKNOWN",
        rate=float(rate[0]) if rate else 0,
        interfaces=tuple(dict.fromkeys(filter(None, interfaces))),
        cpus=parse_cpu_list(read_line(device / "device/local_cpulist")),
        path=path,
        subnet=f"{read_line(path / 'gids/0')[:19]} {read_line(path / 'sm_lid')}" if layer == "InfiniBand" else "",
        driver=_driver(device),
    )


def _driver(device: Path) -> str:
    return (device / "device/driver").resolve().name


def _kind(device: Path, link_layer: str) -> str:
    # udev may rename a device, so its driver counts too.
    names = (device.name, _driver(device))
    if link_layer == "OmniPath" or any(name.startswith(("hfi", "opa")) for name in names):
        return "Omni-Path"
    is_rnic = "RNIC" in read_line(device / "node_type")
    if is_rnic or any(name.startswith(("i40iw", "cxgb", "siw", "iw")) for name in names):
        return "iWARP"
    return {"InfiniBand": "InfiniBand", "Ethernet": "RoCE"}.get(link_layer, "its link layer")


def best_ports(ports: Iterable[Port]) -> list[Port]:
    """Active ports of the best kind and, among those, the highest rate: a slow rail would hold up the rest.

    Of separate fabrics, the one with most of those ports, else the first.
    """
    usable = [port for port in ports if not port.obstacle]
    rank = {port.name: (-_USABLE.index(port.kind), port.rate) for port in usable}
    best = [port for port in usable if rank[port.name] == max(rank.values())]
    subnets = Counter(port.subnet for port in best)
    return [port for port in best if port.subnet == subnets.most_common(1)[0][0]]


def nearest_ports(ports: Iterable[Port], cpus: Collection[int]) -> list[Port]:
    """The ports that are near one of these cores, or all ports if none is."""
    ports = list(ports)
    return [port for port in ports if port.cpus.intersection(cpus)] or ports
