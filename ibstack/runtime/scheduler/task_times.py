"""How long each kind of task has taken on each node. No I/O."""

from collections import defaultdict
from statistics import median

from ibstack.core.run.history import SlowNode, TaskKind

_MOST_KINDS, _KINDS_SHOWN, _LONGEST_NAME = 200, 10, 100
_LEAST_TASKS, _SLOW_FACTOR, _LEAST_LOST_SECONDS = 5, 2, 10


class TaskTimes:
    def __init__(self) -> None:
        self._kinds: dict[str, defaultdict[str, list[float]]] = {}
        """The count and the seconds, by kind and host."""
        self.count = 0

    def add(self, kind: str, host: str, seconds: float) -> None:
        if kind not in self._kinds:
            kind = kind if len(self._kinds) < _MOST_KINDS else "(others)"
            self._kinds.setdefault(kind, defaultdict(lambda: [0, 0]))
        total = self._kinds[kind][host]
        total[0] += 1
        total[1] += seconds
        self.count += 1

    def _costliest(self) -> list[TaskKind]:
        kinds = (
            TaskKind(kind, int(sum(n for n, _ in hosts.values())), round(sum(took for _, took in hosts.values()), 3))
            for kind, hosts in self._kinds.items()
        )
        return sorted(kinds, key=lambda kind: -kind.seconds)[:_KINDS_SHOWN]

    def summary(self) -> tuple[list[TaskKind], SlowNode | None]:
        kinds = self._costliest()
        return [TaskKind(k.name[:_LONGEST_NAME], k.count, k.seconds) for k in kinds], self._slowest(kinds)

    def _slowest(self, kinds: list[TaskKind]) -> SlowNode | None:
        # Its tasks, their time, and their time at the usual pace.
        hosts: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
        for kind in kinds:
            paces = {host: took / n for host, (n, took) in self._kinds[kind.name].items() if n >= _LEAST_TASKS}
            for host in sorted(paces, key=paces.__getitem__)[-_KINDS_SHOWN:] if len(paces) > 1 else ():
                (count, took), usual = self._kinds[kind.name][host], median(p for h, p in paces.items() if h != host)
                hosts[host] = [a + b for a, b in zip(hosts[host], (count, took, count * usual), strict=True)]
        slow = [
            SlowNode(host, round(took / usual, 1), int(count))
            for host, (count, took, usual) in hosts.items()
            if usual and took >= _SLOW_FACTOR * usual and took - usual >= _LEAST_LOST_SECONDS
        ]
        return max(slow, key=lambda node: node.factor, default=None)
