"""Where the nodes find the scheduler, which behind a firewall may not be where it listens."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from ibstack.core.run.files import RunState
from ibstack.core.settings.dask_keys import dotted
from ibstack.core.settings.spec import Spec

AGENT_OPERATION = "ibstack_node_agent"
"""With which an agent makes itself known on the scheduler's own port."""


@dataclass(frozen=True)
class Contact:
    host: str
    for_workers: str
    for_agents: str

    @property
    def shares_port(self) -> bool:
        return self.for_agents == self.for_workers


def scheduler_contact(spec: Spec, state: RunState) -> Contact:
    """Whoever names a port or a contact address may have opened only that one, so the agents use it too."""
    named = {key.replace("_", "-"): value for key, value in dotted(spec.dask).items()}
    contact = str(named.get("distributed.scheduler.contact-address") or "")
    given = urlsplit(f"//{contact.rpartition('://')[2]}")
    host = given.hostname or state.control[0]
    for_workers = f"{spec.protocol}://{host}:{given.port or urlsplit(state.address).port}"
    # ucx:// would load UCX into the agent, and takes further ports anyway.
    shares_port = (contact or spec.scheduler.port) and spec.protocol != "ucx"
    return Contact(host, for_workers, for_workers if shares_port else f"tls://{host}:{state.control[1]}")
