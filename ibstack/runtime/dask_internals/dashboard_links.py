"""Makes the links that a Client shows lead into a run's dashboard. Other clusters' links stay as they are."""

from collections.abc import Callable
from functools import partial

import distributed.client
import distributed.deploy.cluster
import distributed.objects
from distributed.utils import format_dashboard_link

from ibstack.core.run.dashboard_link import link_host, plain_link, with_secret
from ibstack.core.run.files import RunState

LINK_MAKERS = (distributed.client, distributed.deploy.cluster, distributed.objects)
_links: dict[tuple[str, int], Callable[[], str]] = {}


def _link(host: str, port: int) -> str:
    make = _links.get((host, port))
    return make() if make else str(format_dashboard_link(host, port))


def _mend(host: str, port: int, make: Callable[[], str]) -> None:
    _links[host, port] = make
    for module in LINK_MAKERS:
        vars(module)["format_dashboard_link"] = _link


def dashboard_link(state: RunState) -> str:
    if not state.dashboard:
        return ""
    try:
        return with_secret(format_dashboard_link(link_host(state), state.dashboard[1]), state.dashboard_secret)
    except KeyError:  # The user's template names a variable that only Jupyter's processes have.
        return plain_link(state)


def add_secret_to_run_links(state: RunState) -> None:
    if state.dashboard:
        _mend(state.control[0], state.dashboard[1], partial(dashboard_link, state))


def add_secret_to_links(host: str, port: int, secret: str) -> None:
    """For a cluster in this process."""
    _mend(host, port, lambda: with_secret(format_dashboard_link(host, port), secret))
