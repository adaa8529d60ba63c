"""The run's network policy as it applies to this node."""

from __future__ import annotations

import socket
from collections.abc import Collection
from dataclasses import dataclass

from ibstack.core.fabric.interfaces import Interface, choose_interface, list_interfaces, route_source
from ibstack.core.fabric.ports import best_ports, discover_ports
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup.environment import ignore_ucx_files, set_ucx_variables
from ibstack.runtime.startup.ucx_search import claim_ucx, with_usable_ucx


@dataclass(frozen=True)
class Network:
    interface: Interface
    policy: UcxPolicy
    notes: tuple[str, ...]

    @classmethod
    def resolve(cls, spec: Spec, role: str, scheduler_ip: str = "") -> Network:
        found = discover_ports()
        policy = with_usable_ucx(UcxPolicy.resolve(spec, found))
        # A client does not listen, and its node may lack the interface that the others use.
        wanted = spec.interface_for(role) if role != "clients" or isinstance(spec.interface, dict) else None
        routed = route_source(scheduler_ip or socket.gethostname())
        interface, notes = choose_interface(list_interfaces(), policy.ports or best_ports(found), wanted, routed)
        return cls(interface, policy, tuple(notes))

    @property
    def summary(self) -> str:
        return self.policy.summary(self.interface.name)

    def apply(self, cpus: Collection[int] = (), *, gpu: bool = False) -> None:
        set_ucx_variables(self.policy.variables(self.interface.name, cpus, gpu=gpu))
        if self.policy.spec.uses_ucx:
            ignore_ucx_files()
        claim_ucx(self.policy)
