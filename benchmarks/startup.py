"""Workers on one lab node, against dask-jobqueue in the same image.

Ready means that every worker has run a task that imports numpy, pandas and dask.array. CPU and memory are those of
all processes of the workers' job, the container's included.

Then one script runs under both imports of SLURMCluster, on one environment. There CPU is that of the whole lab, with the
script's, the scheduler's and Slurm's.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from benchmarks.places import cpu_seconds, in_lab, memory_guard, node_processes, proportional_memory, show, show_targets
from ibstack.core.units import MIB
from tests.lab import environments

PEERS = ("defaults", "fork", "forkserver")
DROP_IN_WORKERS = 64
SETTLING_SECONDS, IDLE_SECONDS = 5, 15


@dataclass
class Cost:
    joined: float
    wall: float
    cpu: float
    memory: float
    """Of a worker, as is `idle`."""
    idle: float
    least_free: int


def measure(session, kind, workers, per_node):
    """None if the memory guard had to end it."""
    lab = session.lab
    words = [sys.executable, "benchmarks/launcher.py", kind, workers, per_node, lab.image]
    with memory_guard(lab) as least, open(lab.folder / "launcher.log", "w+") as log:
        launcher = session.start(*words, env={"PYTHONPATH": lab.folder / "checkout"}, stdin=subprocess.PIPE, stderr=log)
        try:
            if not (line := launcher.stdout.readline()):
                log.seek(0)
                print(log.read()[-2000:], session.all_logs(), file=sys.stderr)
                return None
            times = json.loads(line)
            assert times["workers"] == workers
            hosts = [line.split()[1] for line in lab.jobs("%j %N") if "worker" in line]
            processes = node_processes(lab, hosts)
            cpu = cpu_seconds(processes)
            memory = proportional_memory(processes) / workers
            time.sleep(SETTLING_SECONDS)
            start, before = time.monotonic(), cpu_seconds(processes)
            time.sleep(IDLE_SECONDS)
            idle = (cpu_seconds(processes) - before) / (time.monotonic() - start) / workers
            return Cost(times["joined"], times["ready"], cpu, memory, idle, least[0])
        finally:
            launcher.communicate(timeout=300)
            lab.clear()


def measure_drop_in(session, python, package, workers):
    """Wall and CPU seconds."""
    lab = session.lab
    init = psutil.Process(
        int((lab.folder / "init.pid").read_text())
    )  # It is credited with the orphans that have ended.
    before = cpu_seconds([init, *lab.processes()])
    script = session.start(python, "benchmarks/drop_in.py", package, workers, stdin=subprocess.PIPE, stderr=None)
    try:
        times = json.loads(script.stdout.readline())
        assert times["workers"] == workers
        return times["ready"], cpu_seconds([init, *lab.processes()]) - before
    finally:
        script.communicate(timeout=300)
        lab.clear()


def compare_imports(workers):
    python = environments.with_ibstack() / "bin/python"
    with in_lab() as session:
        costs = {name: measure_drop_in(session, python, name, workers) for name in ("ibstack", "dask_jobqueue")}
    rows = [
        (f"from {name} import SLURMCluster", f"{wall:.1f} s", f"{cpu:.1f} s") for name, (wall, cpu) in costs.items()
    ]
    show(f"One script, {workers} workers", [("", "WALL", "CPU"), *rows])
    ratio = costs["dask_jobqueue"][1] / costs["ibstack"][1]
    show_targets([("CPU to ready, 10x less", f"{ratio:.1f}x", ratio >= 10)])


def targets(own, peers):
    def less(name, field, peer, wanted):
        ratio = getattr(peer, field) / getattr(own, field)
        return f"{name}, {wanted}x less", f"{ratio:.1f}x", ratio >= wanted

    yield less("CPU against the defaults", "cpu", peers["defaults"], 15)
    yield less("CPU against the best tuning", "cpu", min(peers.values(), key=lambda cost: cost.cpu), 2)
    yield less("wall time against the defaults", "wall", peers["defaults"], 8)
    yield less("memory against the defaults", "memory", peers["defaults"], 4)
    yield less("idle CPU against the defaults", "idle", peers["defaults"], 10)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=128)
    parser.add_argument("--alone", action="store_true", help="leave out dask-jobqueue")
    parser.add_argument("--imports", action="store_true", help="only the script under both imports")
    options = parser.parse_args(arguments)
    if options.imports:
        return compare_imports(min(options.workers, DROP_IN_WORKERS))
    with in_lab() as session:
        kinds = ["ibstack", *(() if options.alone else PEERS)]
        costs = {}
        for kind in kinds:
            costs[kind] = measure(session, kind, options.workers, options.workers)
            print(f"{kind}: {costs[kind]}", file=sys.stderr, flush=True)  # a peer takes minutes
    rows = [
        (
            kind if kind == "ibstack" else f"dask-jobqueue, {kind}",
            f"{c.wall:.1f} s",
            f"{c.cpu:.1f} s",
            f"{c.memory / MIB:.1f} MiB",
            f"{c.idle:.3%}",
        )
        for kind, c in costs.items()
        if c
    ]
    show(f"{options.workers} workers on one node", [("", "WALL", "CPU", "PSS A WORKER", "IDLE CPU A WORKER"), *rows])
    if all(costs.values()) and not options.alone:
        show_targets(targets(costs.pop("ibstack"), costs))
    if not options.alone:
        compare_imports(min(options.workers, DROP_IN_WORKERS))
    return not all(costs.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
