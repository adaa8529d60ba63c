"""What `ibstack verify` finds on one path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Lane:
    transport: str
    device: str


@dataclass(frozen=True)
class PathReport:
    path: str
    source: str
    target: str
    intact: bool
    transports: list[Lane]
    bytes_per_second: int
    packets: int | None
    rdma_expected: bool
    rdma_used: bool
    ok: bool
    obstacle: str = ""
    """Why the connection does without UCX, if it does."""
