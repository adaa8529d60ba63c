"""The way to a run's dashboard."""

import socket
from dataclasses import dataclass

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory


@dataclass(frozen=True)
class DashboardRoute:
    host: str
    port: int
    """The real one, which is not 8787 if that was taken."""
    url: str
    tunnel: list[str]
    """Empty if this machine needs none."""
    tunnel_from_outside: list[str]


def find_dashboard(run: RunDirectory, local_port: int) -> DashboardRoute:
    run.raise_if_ended()
    state = run.state()
    if not state:
        raise IbstackError(f"the scheduler of run {run.name} has not started.", "`ibstack status` says why.")
    if not state.dashboard:
        raise IbstackError(f"run {run.name} has its dashboard off.", "submit with --dashboard 127.0.0.1:8787.")
    host, (address, port) = state.host, state.dashboard
    login = f"{run.record.user}@{socket.gethostname()}"
    on_loopback = address.startswith("127.")
    if not on_loopback or host == socket.gethostname().partition(".")[0]:
        target = host if address == "0.0.0.0" else address
        outside = ["ssh", "-N", "-L", f"{local_port}:{target}:{port}", login]
        return DashboardRoute(host, port, f"http://{target}:{port}/status", [], outside)

    def tunnel(near_port: int, *path: str) -> list[str]:
        return ["ssh", "-N", "-o", "ExitOnForwardFailure=yes", "-L", f"{near_port}:{address}:{port}", *path]

    free = _free_port(local_port)
    outside = tunnel(local_port, "-J", login, f"{run.record.user}@{host}")
    return DashboardRoute(host, port, f"http://localhost:{free}/status", tunnel(free, host), outside)


def _free_port(wanted: int) -> int:
    """On a shared login node the usual port often shows somebody else's cluster."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
