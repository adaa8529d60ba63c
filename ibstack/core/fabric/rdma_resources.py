"""What RDMA takes of a node when every worker talks to every other. Worked out from UCX's defaults, and not measured."""

from ibstack.core.settings.spec import Spec
from ibstack.core.units import MIB, format_size

# Two transports, each with 4,505 buffers to receive and 1,024 to send, of 8,256 bytes.
PINNED_A_PORT = 87 * MIB
MOST_QUEUE_PAIRS = 2**16
# With fewer peers, little of those pools is ever filled.
_SMALL_RUN = 256
_FULL_NODE = 128


def has_too_many_peers_for_rc(spec: Spec) -> bool:
    """RC needs a queue pair for each peer of each worker."""
    return spec.most_workers * (spec.workers_per_node or _FULL_NODE) > MOST_QUEUE_PAIRS


def footprint_warnings(spec: Spec, memory_per_worker: int) -> list[str]:
    if spec.most_workers <= _SMALL_RUN or not spec.uses_ucx or spec.rdma == "off" or spec.ucx.infiniband is False:
        return []
    warnings, pinned = [], PINNED_A_PORT * max(len(spec.ucx.devices), 1)
    if 0 < memory_per_worker < 10 * pinned:
        warnings.append(
            f"Where there is RDMA, it may pin {format_size(pinned)} of each worker's {format_size(memory_per_worker)}, "
            "which tasks then lack. Raise memory_per_worker, or use fewer workers with more threads."
        )
    transports = spec.ucx.env.get("UCX_TLS", "")
    if transports.startswith("rc") and "dc" not in transports and has_too_many_peers_for_rc(spec):
        warnings.append(
            f"UCX_TLS={transports} may need over {MOST_QUEUE_PAIRS:,} queue pairs on a node. "
            "Leave it unset, so that UCX can take DC."
        )
    return warnings
