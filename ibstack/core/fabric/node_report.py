"""What `doctor` says of a node before it has entered a container."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric import checks
from ibstack.core.fabric.checks import OK, WARNING, Check, attempt
from ibstack.core.fabric.driver import check_pair, host_driver
from ibstack.core.fabric.interfaces import choose_interface, list_interfaces, route_source
from ibstack.core.fabric.ports import SYSFS, Port, best_ports, discover_ports
from ibstack.core.fabric.site_variables import site_variables
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.manifest import Manifest
from ibstack.core.settings.spec import Spec


@dataclass
class NodeReport:
    """`ibstack doctor --json` prints these fields."""

    host: str
    rdma_devices: list[str] = field(default_factory=list)
    """The ports that UCX would get."""
    checks: list[Check] = field(default_factory=list)


def examine(spec: Spec, manifest: Manifest | None, sysfs: Path = SYSFS) -> NodeReport:
    """Another sysfs than /sys stands for another node, so this one's interfaces and limits are left out."""
    report, found = NodeReport(socket.gethostname()), discover_ports(sysfs)
    ports: tuple[Port, ...] = ()
    try:
        policy = UcxPolicy.resolve(spec, found)
        ports = policy.ports
        report.checks.append(_ports_check(policy, found))
    except IbstackError as error:
        report.checks.append(Check("RDMA ports", checks.FAILED, error.message, error.hint))
    report.rdma_devices = [port.name for port in ports]
    if site := site_variables():
        kept = " ".join(f"{name}={spec.ucx.env.get(name, value)}" for name, value in site.items())
        report.checks.append(Check("site's UCX settings", OK, kept))

    def driver() -> str:
        loaded = host_driver(sysfs)
        if ports:
            check_pair(loaded, manifest or Manifest())
        return f"host: {loaded}" + (f"; image: {manifest.verbs_stack}" if manifest else "")

    def interface() -> str:
        wanted, routed = spec.interface_for("workers"), route_source(report.host)
        chosen, notes = choose_interface(list_interfaces(), ports or best_ports(found), wanted, routed)
        return "; ".join([f"{chosen.name}, {chosen.ip}", *notes])

    report.checks.append(attempt("driver", driver))
    if ports:
        report.checks.append(checks.queue_pairs(spec, ports))
    if sysfs == SYSFS:
        report.checks.append(attempt("interface", interface))
        report.checks += [checks.locked_memory(spec, ports), checks.map_count(spec, ports), checks.open_files(spec)]
    return report


def _ports_check(policy: UcxPolicy, found: list[Port]) -> Check:
    if not policy.ports:
        wanted = policy.spec.uses_ucx and policy.spec.rdma != "off"
        hint = "login nodes often have none: check a compute node with `ibstack doctor --job`." if wanted else ""
        return Check("RDMA ports", WARNING if wanted else OK, f"no RDMA, because {policy.why_no_rdma}", hint)
    first = policy.ports[0]
    used = f"{', '.join(port.name for port in policy.ports)} ({first.kind}, {first.rate:g} Gb/s)"
    others = [f"not {p.name} ({p.obstacle or f'{p.kind}, {p.rate:g} Gb/s'})" for p in found if p not in policy.ports]
    return Check("RDMA ports", OK, "; ".join([used, *others]))
