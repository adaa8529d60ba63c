"""Rechunks, shuffles, merges and a broadcast with ibstack's defaults, against stock Dask's on tcp.

Other options go to ibstack, such as --partition=NAME.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass
from itertools import groupby, product

from benchmarks.places import answer_of, is_lab, on_any_cluster, show, show_targets
from ibstack.core.units import GIB, MIB, format_size

KIB = 1024
STOCK = ("--protocol=tcp", "--shuffle=dask")
# CPU is judged with the default scratch folder. Memory is judged with one in which the files count.
SCRATCH = {"cpu": (), "memory": ("--set=scratch=/dev/shm",)}


@dataclass(frozen=True)
class Case:
    title: str
    workload: str
    """As benchmarks/all_to_all.py takes it."""
    targets: dict[int, float]
    """The most CPU against stock's, by the number of nodes."""
    options: tuple[str, ...] = ("--memory-per-worker=1GiB",)
    workers: int = 24
    touched: int = 0
    """In the lab, so much memory is touched before each measurement of either side, if the work is mostly new pages."""


CASES = {
    "small": Case("Rechunk, 128 x 128 shards of 16 KiB", f"rechunk:128:{16 * KIB}", {1: 0.2, 4: 0.3}),
    "tenfold": Case("Rechunk, 405 x 405 of 1.6 KiB", "rechunk:405:1640", {}),
    "large": Case("Rechunk, 24 x 24 of 2 MiB", f"rechunk:24:{2 * MIB}", {1: 0.3, 4: 0.7}, touched=6 * GIB),
    "shuffle-small": Case("Shuffle, 200 partitions of 25,000 rows", "shuffle:200:25000", {1: 0.35, 4: 0.45}),
    "merge-small": Case("Merge, 200 partitions of 25,000 rows", "merge:200:25000", {1: 0.35, 4: 0.45}),
    "shuffle-large": Case("Shuffle, 48 partitions of 500,000 rows", "shuffle:48:500000", {1: 0.4, 4: 0.55}),
    "merge-large": Case("Merge, 48 partitions of 500,000 rows", "merge:48:500000", {1: 0.4, 4: 0.55}),
    # 33 chunks of 37 MiB for each worker. With less memory, or 24 workers on two cores, stock Dask's workers are killed.
    "spill": Case(
        "Rechunk of 3 times the memory",
        f"spill:33:{37 * MIB}",
        {1: 0.7, 4: 0.8},
        ("--memory-per-worker=400MiB",),
        workers=8,
    ),
}
BROADCAST_WORKERS, BROADCAST_BYTES, BROADCAST_GAIN = 32, 256 * MIB, 6
BROADCAST_TOUCHED = 10 * GIB


def medians(session, nodes, workers, times, touched, workloads, options):
    """The median CPU, the median wall time and the highest peak of each workload; and the kinds of shuffle that ran."""
    shape = [f"--workers={workers}", f"--workers-per-node={workers // nodes}", "--exclusive", "--time=60m"]
    answer = answer_of(
        session, "ibstack", "run", *shape, *options, "benchmarks/all_to_all.py", times, touched, *workloads
    )
    figures = {}
    for name, runs in answer["results"].items():
        cpu, wall, peak = zip(*runs, strict=True)
        # A later time reuses memory that the allocators have kept, and so seems to need less.
        figures[name] = statistics.median(cpu), statistics.median(wall), max(peak)
    return figures, set(answer["shuffles"])


def compare_shuffles(session, cases, nodes, aspect, own, options):
    times, options = own.times if aspect == "cpu" else 1, [*SCRATCH[aspect], *options]
    if aspect == "memory" and not own.case:  # Stock Dask would put all of it in memory.
        cases = [case for case in cases if case != CASES["spill"]]
    rows, verdicts = (
        [("", "WORKERS", "STOCK CPU S", "OWN", "RATIO", "STOCK WALL S", "OWN", "STOCK PEAK MIB", "OWN")],
        [],
    )
    # A workload would reuse memory that the allocators have kept from an earlier one, so for memory each has its own run.
    for _, group in groupby(
        cases, lambda case: case if aspect == "memory" else (case.options, case.workers, case.touched)
    ):
        alike = list(group)
        settings, touched = alike[0].options, alike[0].touched if own.touches and aspect == "cpu" else 0
        workers = own.workers or alike[0].workers
        run = session, nodes, workers, times, touched, [case.workload for case in alike]
        stock, ours = medians(*run, [*settings, *options, *STOCK]), medians(*run, [*settings, *options])
        if (stock[1], ours[1]) != ({"dask"}, {"node"}):
            sys.exit(f"The shuffles that ran were {stock[1]} and {ours[1]}.")
        for case in alike:
            cpu, wall, peak = zip(stock[0][case.workload], ours[0][case.workload], strict=True)
            ratio, name = cpu[1] / cpu[0], f"{case.title}, nodes: {nodes}"
            seconds = [f"{figure:.2f}" for figure in (*cpu, ratio, *wall)]
            rows.append((case.title, workers, *seconds, *(round(size / MIB) for size in peak)))
            if aspect == "cpu" and (most := case.targets.get(nodes)):
                verdicts.append((f"{name}: CPU at most {most}x", f"{ratio:.2f}x", ratio <= most))
            elif aspect == "memory":
                verdicts.append((f"{name}: memory at most 1x", f"{peak[1] / peak[0]:.2f}x", peak[1] <= peak[0]))
    show(f"For {aspect}, nodes: {nodes}", rows)
    return verdicts


def compare_broadcast(session, touched, own, options):
    rows, method = {}, f", with {format_size(touched)} touched before" if touched else ""
    for name, protocol in (("scatter", STOCK), ("broadcast", ())):
        workload, words = f"{name}:1:{BROADCAST_BYTES}", ["--memory-per-worker=1GiB", *options, *protocol]
        rows[name] = medians(session, 1, BROADCAST_WORKERS, own.times, touched, [workload], words)[0][workload]
    table = [(name, f"{cpu:.2f}", f"{wall:.2f}") for name, (cpu, wall, _) in rows.items()]
    show(f"256 MiB to {BROADCAST_WORKERS} workers of a node{method}", [("", "CPU S", "WALL S"), *table])
    gain = rows["scatter"][1] / rows["broadcast"][1]
    return [(f"Broadcast{method}: {BROADCAST_GAIN}x the speed of scatter", f"{gain:.1f}x", gain >= BROADCAST_GAIN)]


def main(arguments):
    parser = argparse.ArgumentParser(prog="scripts/bench exchange", description=__doc__, allow_abbrev=False)
    parser.add_argument("--case", action="append", choices=[*CASES, "broadcast"], help="only this; may be repeated")
    parser.add_argument("--nodes", action="append", type=int, help="1 and 4 by default; may be repeated")
    parser.add_argument("--only", choices=SCRATCH, help="measure only this; memory is measured once, in /dev/shm")
    parser.add_argument("--workers", type=int, help="24 by default, and 8 for spill")
    parser.add_argument("--times", type=int, default=3, help="the figures are medians of so many")
    parser.add_argument(
        "--no-touch", dest="touches", action="store_false", help="in the lab, do not touch free memory beforehand"
    )
    own, options = parser.parse_known_args(arguments)
    names, verdicts = own.case or [*CASES, "broadcast"], []
    layouts = own.nodes or (1, 4)
    with on_any_cluster(NODES=max(layouts) + 1) as session:  # One is the scheduler's.
        own.touches &= is_lab(session)  # Elsewhere the client does not share the workers' memory.
        if cases := [CASES[name] for name in names if name in CASES]:
            for aspect, nodes in product([own.only] if own.only else SCRATCH, layouts):
                verdicts += compare_shuffles(session, cases, nodes, aspect, own, options)
        if "broadcast" in names:
            for touched in (0, BROADCAST_TOUCHED) if own.touches else (0,):
                verdicts += compare_broadcast(session, touched, own, options)
    if verdicts:
        show_targets(verdicts)


if __name__ == "__main__":
    main(sys.argv[1:])
