"""Pools: the kinds of worker that a run has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ibstack.core.errors import InputError, suggest
from ibstack.core.records import encode
from ibstack.core.settings import value_types as k
from ibstack.core.settings.schema import keys, setting
from ibstack.core.units import MIB, normalise_word

# The run's own workers and jobs go by these.
_TAKEN_NAMES = ("clients", "cpu", "gpu", "scheduler", "workers")


@dataclass(frozen=True)
class Pool:
    """What is unset comes from the key of the same name at the top level, or in `slurm`."""

    workers: int | None = setting(k.count(0), None, "Number of workers.", unset="1, or adapt's minimum")
    adapt: tuple[int, int] | None = setting(k.SPAN, None, "Follow the tasks that need its resources.")
    threads: int | None = setting(k.count(1, 4096), None, "Threads of each worker.")
    memory_per_worker: int | None = setting(k.size(32 * MIB), None, "Memory limit of each worker.")
    workers_per_node: int | None = setting(
        k.count(1, 65536), None, "The most workers to put on one node.", unset="what fits"
    )
    gpus_per_node: int | None = setting(
        k.count(1, 64), None, "GPUs on each node. Each gets one worker.", unset="CPU workers"
    )
    nodes_per_job: int | None = setting(k.count(), None, "Nodes in each array task.")
    time: int | None = setting(k.duration(60), None, "Time limit of its jobs.")
    min_time: int | None = setting(k.duration(60), None, "The shortest time limit that Slurm may give.")
    resources: dict[str, float] | None = setting(k.AMOUNTS, None, "Dask resources, beside one of the pool's name.")
    partition: str | None = setting(k.PARTITIONS, None, "Slurm partition.")
    account: str | None = setting(k.WORD, None, "Account to charge.")
    qos: str | None = setting(k.WORD, None, "Quality of service.")
    constraint: str | None = setting(k.WORD, None, "Node features, or none.", unset="inherited in the same partition")
    reservation: str | None = setting(k.WORD, None, "Reservation to run in.")
    exclusive: bool | None = setting(k.FLAG, None, "Give its jobs whole nodes.")
    options: tuple[str, ...] | None = setting(k.OPTIONS, None, "More sbatch options for its jobs; [] for none.")

    @property
    def first_size(self) -> int:
        if self.workers is not None:
            return self.workers
        return self.adapt[0] if self.adapt else self.gpus_per_node or 1

    @property
    def most_workers(self) -> int:
        return self.adapt[1] if self.adapt else self.first_size


POOL_KEYS = keys(Pool)


def set_keys(pool: Pool) -> dict[str, Any]:
    return {key: value for key, value in encode(pool).items() if value is not None}


def _read_pools(raw: Any) -> dict[str, dict[str, Any]]:
    """Mappings by name, or NAME.KEY=VALUE items as flags give them. They stay mappings, so that layers merge key by key."""
    pools: dict[str, dict[str, Any]] = {}
    for written, body in k.as_mapping(raw).items():
        name, _, key = written.strip().partition(".")
        if not re.fullmatch(r"[A-Za-z]\w{0,31}", name.replace("-", "_"), re.ASCII) or name.lower() in _TAKEN_NAMES:
            hint = f"use letters, digits and underscores, and none of: {', '.join(_TAKEN_NAMES)}."
            raise InputError(f"{name!r} cannot name a pool.", hint)
        if not key and not isinstance(body, Mapping | None):
            raise InputError(
                f"pool {name} needs keys.", f"write {name}: {{workers: 2}}, or {name}.workers=2 in a flag."
            )
        pools.setdefault(name, {}).update(_read_pool(name, {key: body} if key else body or {}))
    return pools


def _read_pool(name: str, body: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, raw in body.items():
        key = re.sub(r"[-\s]+", "_", normalise_word(written)).removeprefix("slurm.")
        if key == "slurm" and isinstance(raw, Mapping):
            values |= _read_pool(name, raw)
        elif key not in POOL_KEYS:
            raise InputError(f"pool {name} has no key {written}.", suggest(key, POOL_KEYS, "keys of a pool"))
        elif raw is not None:
            try:
                values[key] = POOL_KEYS[key].kind.read(raw)
            except InputError as error:
                raise InputError(f"{name}.{key}: {error.message}", error.hint) from None
    return values


def _show_pools(pools: Mapping[str, Pool]) -> str:
    return ", ".join(
        f"{name}.{key}={POOL_KEYS[key].kind.show(value)}"
        for name, pool in pools.items()
        for key, value in set_keys(pool).items()
    )


POOLS = k.ValueType("mapping", _read_pools, _show_pools)
