"""What `ibstack doctor --run` finds."""

from dataclasses import dataclass, field

from ibstack.core.fabric.checks import Check

STEPS = START, PORTS, PATHS, SHUFFLE, KILL, SCALE = "start", "RDMA ports", "paths", "shuffle", "kill", "scale"
CLIENT_STEPS = (PATHS, SHUFFLE, KILL)


@dataclass(frozen=True)
class Finding:
    """The client prints one on each line."""

    step: str
    checks: list[Check]
    ratios: dict[str, float] = field(default_factory=dict)


@dataclass
class SiteReport:
    """`ibstack doctor --run --json` prints these fields."""

    host: str
    run: str = ""
    rdma_devices: list[str] = field(default_factory=list)
    """The ports that the worker nodes use."""
    checks: list[Check] = field(default_factory=list)
    baseline: str = "tls"
    """The protocol of the stock Dask that the ratios compare with."""
    ratios: dict[str, float] = field(default_factory=dict)
    """How many times as fast as stock Dask: shuffle, dask_shuffle and transfer."""
