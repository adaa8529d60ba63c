"""Makes the links that a Client shows lead into a run's dashboard. Other clusters' links stay as they are."""

import distributed.client
import distributed.objects
from distributed.utils import format_dashboard_link

from ibstack.core.run.dashboard_link import link_host, plain_link, with_secret
from ibstack.core.run.files import RunState

LINK_MAKERS = (distributed.client, distributed.objects)
_runs: dict[tuple[str, int], RunState] = {}


def _link(host: str, port: int) -> str:
    state = _runs.get((host, port))
    return dashboard_link(state) if state else str(format_dashboard_link(host, port))


def dashboard_link(state: RunState) -> str:
    if not state.dashboard:
        return ""
    try:
        return with_secret(format_dashboard_link(link_host(state), state.dashboard[1]), state.dashboard_secret)
    except KeyError:  # The user's template names a variable that only Jupyter's processes have.
        return plain_link(state)


def mend_links_to(state: RunState) -> None:
    if state.dashboard:
        _runs[state.control[0], state.dashboard[1]] = state
        for module in LINK_MAKERS:
            vars(module)["format_dashboard_link"] = _link
