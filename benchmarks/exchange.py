"""Every worker sends a shard to every other, on tcp and on tls-ucx. Other options go to ibstack, such as --partition=NAME."""

import argparse
import sys
from dataclasses import dataclass

from benchmarks.places import on_any_cluster, show, show_targets
from benchmarks.transport import last_json
from ibstack.core.units import MIB, format_size

KIB = 1024


@dataclass(frozen=True)
class Case:
    workload: str
    nodes: int
    workers: int
    size: int
    """Of a shard, or of what is broadcast."""
    cpu_targets: tuple[float, ...] = ()
    """Against tcp, for each time that it runs."""
    memory_target: float | None = None
    files_target: float | None = None

    def __str__(self):
        nodes = "one node" if self.nodes == 1 else f"{self.nodes} nodes"
        return f"{self.workload}, {nodes}, {self.workers} workers" + f", {format_size(self.size)}" * bool(self.size)


CASES = {
    "small": Case("rechunk", 1, 48, 256 * KIB, (1.0, 0.8), 1.0, 1.2),
    "large": Case("rechunk", 1, 24, 2 * MIB, (0.8, 0.8), 1.0),
    "wide": Case("rechunk", 2, 128, 16 * KIB, (1.0, 1.0)),
    "tasks": Case("tasks", 2, 128, 0, (0.8,)),
    "shuffle-24": Case("shuffle", 1, 24, 128 * KIB),
    "shuffle-48": Case("shuffle", 1, 48, 128 * KIB),
    "broadcast": Case("broadcast", 1, 32, 256 * MIB),
}


def measure(session, case, protocol, options):
    shape = [f"--workers={case.workers}", f"--workers-per-node={case.workers // case.nodes}", "--exclusive"]
    workload = "scatter" if (case.workload, protocol) == ("broadcast", "tcp") else case.workload
    words = ["run", *shape, "--memory-per-worker=1GiB", "--time=20m", f"--protocol={protocol}", *options]
    return last_json(session.ibstack(*words, "benchmarks/all_to_all.py", workload, case.size, timeout=None))


def describe(case, result):
    if case.workload == "broadcast":
        memory = f"{result['memory'] / case.size:.2f} copies"
    else:
        memory = f"{result['memory'] / (case.workers * (case.workers - 1)) / KIB:.0f} KiB a peer"
    cpu, wall = (", ".join(f"{seconds:.1f}" for seconds in result[kind]) for kind in ("cpu", "wall"))
    return cpu, wall, memory, result["files"]


def targets(case, tcp, own):
    figures = [
        (f"CPU, time {turn + 1}", own["cpu"][turn] / tcp["cpu"][turn], most)
        for turn, most in enumerate(case.cpu_targets)
    ]
    figures += [("memory", own["memory"] / tcp["memory"], case.memory_target)]
    figures += [("open files", own["files"] / tcp["files"], case.files_target)]
    for name, ratio, most in figures:
        if most:
            yield f"{case}: {name}, at most {most}x tcp", f"{ratio:.2f}x", ratio <= most
    if case.workload == "broadcast":
        copies, gain = own["memory"] / case.size, tcp["wall"][0] / own["wall"][0]
        yield f"{case}: under 2 copies", f"{copies:.2f}", copies < 2
        yield f"{case}: 10x faster than scatter on tcp", f"{gain:.1f}x", gain >= 10


def main(arguments):
    parser = argparse.ArgumentParser(prog="scripts/bench exchange", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="only this one; may be repeated")
    own, options = parser.parse_known_args(arguments)
    verdicts = []
    with on_any_cluster() as session:
        for case in (CASES[name] for name in own.case or CASES):
            results = {protocol: measure(session, case, protocol, options) for protocol in ("tcp", "tls-ucx")}
            rows = [(protocol, *describe(case, result)) for protocol, result in results.items()]
            show(str(case), [("", "CPU S", "WALL S", "MEMORY", "OPEN FILES"), *rows])
            verdicts += targets(case, *results.values())
    if verdicts:
        show_targets(verdicts)


if __name__ == "__main__":
    main(sys.argv[1:])
