"""One UCX policy a run, turned into variables on each node, for every role alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.load_time_variables import load_variables
from ibstack.core.fabric.ports import Port, best_ports, nearest_ports
from ibstack.core.fabric.site_variables import site_variables
from ibstack.core.settings.gpu_options import without_cuda
from ibstack.core.settings.spec import Spec

# Each end of a pair picks its transports by itself. So nothing here may depend on the run's size or on the node.
_FOR_RDMA = {
    # UCX rates DC above RC from 60 peers on, and rules RC out above 256. So this is DC where there is one, else RC.
    "UCX_NUM_EPS": "256",
    # An upper bound: a pair uses as many ports as both ends have.
    "UCX_MAX_RNDV_RAILS": "4",
    # Where the registration cache is on, it would keep freed memory pinned. Each region can split a mapping in three.
    "UCX_RCACHE_MAX_UNRELEASED": "0",
    "UCX_RCACHE_MAX_REGIONS": "8192",
}


NO_DEVICE = "there is no RDMA device"


def wants_rdma(spec: Spec) -> bool:
    return spec.uses_ucx and spec.rdma != "off" and spec.ucx.infiniband is not False


def needs_rdma(spec: Spec) -> bool:
    return spec.rdma == "require" or spec.ucx.infiniband is True or spec.ucx.tcp is False


@dataclass(frozen=True)
class UcxPolicy:
    spec: Spec
    ports: tuple[Port, ...]
    """What UCX gets. Empty without RDMA."""
    why_no_rdma: str
    site: dict[str, str] = field(default_factory=dict)
    """The site's own variables that describe the fabric."""

    @classmethod
    def resolve(cls, spec: Spec, found: Sequence[Port]) -> UcxPolicy:
        if not spec.uses_ucx:
            return cls(spec, (), f"protocol {spec.protocol} does not use it")
        if not wants_rdma(spec):
            return cls(spec, (), "it is switched off")
        named = spec.ucx.devices or spec.ucx.env.get("UCX_NET_DEVICES", "").split(",")
        named = [name for name in named if spec.ucx.devices or ":" in name]
        ports = _named_ports(named, found) if named and found else best_ports(found)
        if ports:
            return cls(spec, tuple(ports), "", site_variables())
        why = "; ".join(f"{port.name}: {port.obstacle}" for port in found) or NO_DEVICE
        if needs_rdma(spec):
            raise IbstackError(
                f"RDMA is required, but {why}.", "choose nodes with InfiniBand, or allow TCP with --rdma auto."
            )
        return cls(spec, (), why)

    def summary(self, interface: str) -> str:
        if self.ports:
            return f"RDMA on {','.join(port.name for port in self.ports)}"
        return f"TCP on {interface} (no RDMA: {self.why_no_rdma})"

    def variables(self, interface: str, cpus: Collection[int] = (), *, gpu: bool = False) -> dict[str, str]:
        """The environment of a process on these cores. Variables override every ucx.conf, and Dask's own settings."""
        spec = self.spec
        if not spec.uses_ucx:
            return {}
        ports = nearest_ports(self.ports, cpus)
        # ucx:// connects through TCP unless rdmacm does it. tls-ucx has its own socket for that.
        rdmacm = bool(spec.ucx.rdmacm and ports)
        tcp = spec.protocol == "ucx" and not (rdmacm and spec.ucx.tcp is False)
        # Not `ib`, which includes UD: with no DC, UCX would take that, and it copies.
        allowed = {"rc": bool(ports), "dc": bool(ports), "sm": spec.ucx.shared_memory, "tcp": tcp, "self": True}
        transports = [name for name, is_allowed in allowed.items() if is_allowed]
        if gpu:
            transports += self._cuda_transports()
        variables = {"UCX_TLS": ",".join(transports), **load_variables(spec.protocol)}
        devices = [port.name for port in ports]
        if tcp:
            devices.append(interface)
        if devices:
            variables["UCX_NET_DEVICES"] = ",".join(devices)
        if ports:
            variables |= self.site | _FOR_RDMA
        if ports and "UCX_TLS" not in spec.ucx.env:
            variables["UCX_WARN_INVALID_CONFIG"] = "n"  # Each process would warn if the adapter has no DC.
        if gpu and spec.protocol == "tls-ucx":
            # As ucxx has it. UCX then asks the driver what an address is, whenever and however it was allocated.
            variables["UCX_MEMTYPE_CACHE"] = "n"
        if ports and all(port.device.startswith("rxe") for port in ports):
            # Older UCX, 1.18 included, takes Soft-RoCE's datagrams for another address's, and never connects.
            variables["UCX_UD_VERBS_ETH_DGID_CHECK"] = "n"
        if spec.protocol == "ucx":
            variables["UCX_SOCKADDR_TLS_PRIORITY"] = "rdmacm" if rdmacm else "tcp"
            # UCX would pass over an interface that is a bridge, and then retry for ever.
            variables["UCX_TCP_BRIDGE_ENABLE"] = "y"
            # ucxx sets variables that only GPUs use. A user's own may be misspelt, and then the warning stays.
            variables["UCX_WARN_UNUSED_ENV_VARS"] = "y" if spec.ucx.env else "n"
        variables |= spec.ucx.env
        if not gpu and spec.has_gpus:
            variables["UCX_TLS"] = without_cuda(variables["UCX_TLS"])
        return variables

    def _cuda_transports(self) -> list[str]:
        ucx = self.spec.ucx
        if ucx.nvlink is None and ucx.cuda_copy is None:
            return ["cuda"]
        if ucx.nvlink:
            return ["cuda_copy", "cuda_ipc"]
        return [] if ucx.cuda_copy is False else ["cuda_copy"]


def _named_ports(names: Sequence[str], found: Sequence[Port]) -> list[Port]:
    """UCX only warns of a name that it does not know, and goes on over TCP."""
    ports = [port for port in found if (port.name in names or port.device in names) and not port.obstacle]
    if not ports:
        listing = ", ".join(f"{port.name} ({port.obstacle or 'active'})" for port in found)
        raise IbstackError(
            f"none of the RDMA ports {', '.join(names)} is active here.",
            f"leave ucx.devices unset so that each node picks its own. This node has: {listing}.",
        )
    return ports
