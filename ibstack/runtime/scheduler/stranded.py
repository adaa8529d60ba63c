"""Holds the fleet's invariant: while tasks wait, workers are coming or the client is told. No I/O."""

from collections.abc import Collection, Iterator

from ibstack.runtime.scheduler.actions import Action, FailWaitingTasks, WarnClients
from ibstack.runtime.scheduler.fleet import Fleet

# A script may submit its tasks first, and scale in its next line.
PATIENCE_SECONDS = 10


class StrandedTasks:
    def __init__(self) -> None:
        self._since: dict[frozenset[str], float] = {}
        self._warned: set[frozenset[str]] = set()

    def decide(self, fleet: Fleet, waiting: Collection[frozenset[str]], now: float) -> Iterator[Action]:
        """`waiting` has, for the tasks that no worker can take now, the pools that could run them."""
        stranded = [pools for pools in waiting if not any(map(fleet.workers_are_coming, pools))]
        self._since = {pools: self._since.get(pools, now) for pools in stranded}
        self._warned &= self._since.keys()
        for pools in (pools for pools, since in self._since.items() if now - since >= PATIENCE_SECONDS):
            if reason := next(filter(None, map(fleet.why_empty, sorted(pools))), ""):
                yield FailWaitingTasks(pools, reason)
            elif pools not in self._warned:  # The user has chosen this size, and may yet choose another.
                self._warned.add(pools)
                yield WarnClients(_warning(fleet, pools))


def _warning(fleet: Fleet, pools: frozenset[str]) -> str:
    if not pools:
        spec = fleet.spec
        known = sorted({name for group in fleet.record.groups for name in spec.resources_of(group.name, group.threads)})
        return f"Tasks are waiting for resources that no worker of the run has. Its workers have: {', '.join(known) or 'none'}."
    if fleet.first_pool in pools:
        return "Tasks are waiting, and the run has asked for no workers. Call `scale` or `adapt`."
    return f"Tasks are waiting for pool {min(pools)}, which has no workers. Run `ibstack scale --pool {min(pools)} N`."
