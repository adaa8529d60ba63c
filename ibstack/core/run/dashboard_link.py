"""The link to a run's dashboard. Its secret leads the path, so that it passes any proxy and needs no cookie."""

import re
import socket
from urllib.parse import urlsplit

from ibstack.core.run.files import RunState

LINK_KEY = "distributed.dashboard.link"
"""Dask's template for the link."""
LINK_VARIABLE = "DASK_DISTRIBUTED__DASHBOARD__LINK"


def with_secret(link: str, secret: str) -> str:
    """Between the dashboard's root, wherever a proxy has put it, and the page."""
    if not secret:
        return link
    parts = urlsplit(link)
    page = re.search(r"(/[a-z][a-z-]*)?/?$", parts.path)
    assert page
    return parts._replace(path=f"{parts.path[: page.start()]}/{secret}{page[1] or '/status'}").geturl()


def is_on_this_host(state: RunState) -> bool:
    return state.host.partition(".")[0] == socket.gethostname().partition(".")[0]


def link_host(state: RunState) -> str:
    """The scheduler's own address, which a client can reach, unless the dashboard listens on another."""
    address = state.dashboard[0] if state.dashboard else "0.0.0.0"
    is_elsewhere = address.startswith("127.") and not is_on_this_host(state)
    return state.control[0] if address == "0.0.0.0" or is_elsewhere else address


def plain_link(state: RunState) -> str:
    if not state.dashboard:
        return ""
    return with_secret(f"http://{link_host(state)}:{state.dashboard[1]}/status", state.dashboard_secret)
