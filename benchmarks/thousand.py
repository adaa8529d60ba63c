"""Real workers on an 8-node lab, on the default protocol, each running a task. Grows while 3 GiB stay free."""

import argparse
import math
import sys

import psutil

from benchmarks.places import LEAST_FREE_MEMORY, in_lab, show, show_targets
from benchmarks.startup import measure
from ibstack.core.units import GIB, MIB

NODES = 8


def plot(costs, file):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    axes.plot(list(costs), [cost.wall for cost in costs.values()], "o-", label="each has run a task")
    axes.plot(list(costs), [cost.joined for cost in costs.values()], "s--", label="all have joined")
    axes.set(xlabel="workers", ylabel="seconds from submit", xlim=0, ylim=0)
    axes.set_title(f"Real workers on {NODES} lab nodes that share {psutil.cpu_count()} cores")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[250, 500, 1000, 1500, 2000])
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args(arguments)
    costs, needed_a_worker = {}, 0
    with in_lab(NODES=NODES, CPUS=2 * math.ceil(max(options.steps) / NODES / 2) + 2) as session:
        for step in options.steps:
            free = psutil.virtual_memory().available
            # The last step is as large as the memory allows.
            workers = min(step, int((free - LEAST_FREE_MEMORY) * 0.97 / needed_a_worker)) if costs else step
            cost = workers > max(costs, default=0) and measure(session, "ibstack", workers, math.ceil(workers / NODES))
            if not cost:
                break
            costs[workers], needed_a_worker = cost, (free - cost.least_free) / workers
            print(f"{workers} workers: {cost.wall:.1f} s", file=sys.stderr)
            if workers < step:
                break
    rows = [
        (
            n,
            f"{c.joined:.1f} s",
            f"{c.wall:.1f} s",
            f"{c.cpu:.0f} s",
            f"{c.memory / MIB:.1f} MiB",
            f"{c.idle:.3%}",
            f"{c.least_free / GIB:.1f} GiB",
        )
        for n, c in costs.items()
    ]
    header = ("WORKERS", "JOINED", "READY", "CPU", "PSS A WORKER", "IDLE CPU A WORKER", "LEAST FREE")
    show("Real workers; CPU and memory include the scheduler's", [header, *rows])
    if 1000 in costs:
        show_targets([("1,000 workers within 120 s", f"{costs[1000].wall:.1f} s", costs[1000].wall <= 120)])
    if options.plot:
        plot(costs, options.plot)
    return not costs


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
