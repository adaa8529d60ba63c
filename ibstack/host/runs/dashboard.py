"""The way to a run's dashboard."""

import os
import socket
from dataclasses import dataclass

from ibstack.core.errors import IbstackError
from ibstack.core.run.dashboard_link import is_on_this_host, link_host, with_secret
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunState
from ibstack.core.settings.spec import Spec
from ibstack.host.dask_files import link_template

_REACH_SECONDS = 3


@dataclass(frozen=True)
class DashboardRoute:
    host: str
    port: int
    """The real one, which is not 8787 if that was taken."""
    url: str
    tunnel: list[str]
    """Empty if this machine needs none."""
    tunnel_from_outside: list[str]
    url_from_outside: str
    """Through that tunnel."""
    link: str
    """As distributed.dashboard.link has it, such as through Jupyter's proxy. Else the url."""


def find_dashboard(run: RunDirectory, local_port: int) -> DashboardRoute:
    run.raise_if_ended()
    state = run.state()
    if not state:
        raise IbstackError(f"the scheduler of run {run.name} has not started.", "`ibstack status` says why.")
    if not state.dashboard:
        raise IbstackError(f"run {run.name} has its dashboard off.", "submit without `dashboard: off`.")
    host, (address, port) = state.host, state.dashboard
    login = f"{run.record.user}@{socket.gethostname()}"

    def url(target: str, near_port: int) -> str:
        return with_secret(f"http://{target}:{near_port}/status", state.dashboard_secret)

    def route(near_url: str, near: list[str], outside: list[str]) -> DashboardRoute:
        link = configured_link(run.record.spec, state) or near_url
        return DashboardRoute(host, port, near_url, near, outside, url("localhost", local_port), link)

    target = host if address == "0.0.0.0" else address
    # Some sites close the compute network to login nodes. An open address is taken as the user gave it.
    is_in_reach = not address.startswith("127.") and (not state.dashboard_secret or _accepts(target, port))
    if is_in_reach or is_on_this_host(state):
        return route(url(target, port), [], ["ssh", "-N", "-L", f"{local_port}:{target}:{port}", login])

    def tunnel(near_port: int, *path: str) -> list[str]:
        far_end = "127.0.0.1" if address == "0.0.0.0" else address
        return ["ssh", "-N", "-o", "ExitOnForwardFailure=yes", "-L", f"{near_port}:{far_end}:{port}", *path]

    free = _free_port(local_port)
    outside = tunnel(local_port, "-J", login, f"{run.record.user}@{host}")
    return route(url("localhost", free), tunnel(free, host), outside)


def configured_link(spec: Spec, state: RunState) -> str:
    """Empty with no template, or with one whose variables only Jupyter's processes have."""
    if not state.dashboard or not (template := link_template(spec)):
        return ""
    try:
        link = template.format_map(
            {**os.environ, "scheme": "http", "host": link_host(state), "port": state.dashboard[1]}
        )
    except (LookupError, ValueError):
        return ""
    return with_secret(link, state.dashboard_secret)


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except OSError:
        return False
    return True


def _free_port(wanted: int) -> int:
    """On a shared login node the usual port often shows somebody else's cluster."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
