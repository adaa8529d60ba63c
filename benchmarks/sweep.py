"""ibstack.sweep on a real run of this machine, with a stand-in for Slurm, against client.map on that run and against Frisky."""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

PEER_INPUTS, REPEATS = 10_000, 3
SHORTEST, LONGEST = 0.001, 20
SLEEPS = ("spread-shuffled", "spread-ascending", "jump-shuffled", "jump-ascending")


def trivial(number):
    return number & 127


def cpu_of(pids, work, count):
    """CPU-seconds an input, of all these processes."""
    processes = [psutil.Process(pid) for pid in {os.getpid(), *pids}]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    results = work(range(count))
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    assert len(results) == count and all(result == trivial(n) for n, result in enumerate(results))
    return used / count


def measure_frisky(workers):
    import frisky.cluster

    frisky.cluster._WORKER_START_TIMEOUT = 300  # 32 imports at once take longer than its 10 s on two cores.
    options = {"processes": True, "silence_summary": True, "dashboard_address": "127.0.0.1:0"}
    with frisky.LocalCluster(n_workers=workers, threads_per_worker=1, **options) as cluster:
        client, pids = cluster.get_client(), [child.pid for child in psutil.Process().children(recursive=True)]

        def mapped(offset):
            return lambda inputs: client.gather(client.map(trivial, [n + 2**20 * offset for n in inputs]))

        cpu_of(pids, mapped(0), 100)
        return median(cpu_of(pids, mapped(1 + repeat), PEER_INPUTS) for repeat in range(REPEATS))


def measure_cpu(client, count):
    from ibstack import sweep

    scheduler = client.run_on_scheduler(os.getpid)
    pids = [scheduler, *client.run(os.getpid).values()]
    sweep(trivial, range(1000))
    plain, kept = [], []
    for repeat in range(REPEATS):
        plain.append(cpu_of(pids, lambda inputs: sweep(trivial, inputs), count))
        kept.append(cpu_of(pids, lambda inputs, name=f"kept-{repeat}": sweep(trivial, inputs, keep=name), count))
    found = {"sweep": median(plain), "keep": median(kept), "memory": psutil.Process(scheduler).memory_info().rss}
    found["resumed"] = cpu_of(pids, lambda inputs: sweep(trivial, inputs, keep="kept-0"), count)
    found["tenfold"] = cpu_of(pids, lambda inputs: sweep(trivial, inputs), 10 * count)
    found["memory_after"] = psutil.Process(scheduler).memory_info().rss
    found["map"] = cpu_of(pids, lambda inputs: client.gather(client.map(trivial, inputs)), PEER_INPUTS)
    return found


def durations(shape, total):
    """spread: even on a logarithmic scale. jump: a hundredth of the time in the shortest, and the rest in the longest."""
    dice, times = random.Random(0), []
    if shape.startswith("jump"):
        times = [SHORTEST] * round(total * 0.01 / SHORTEST) + [LONGEST] * round(total * 0.99 / LONGEST)
    while shape.startswith("spread") and sum(times) < total:
        times.append(math.exp(dice.uniform(math.log(SHORTEST), math.log(LONGEST))))
    dice.shuffle(times)
    return sorted(times) if shape.endswith("ascending") else times


def measure_sleep(shape, workers, seconds):
    """Against all workers finishing together, which no schedule can beat."""
    from ibstack import sweep

    times, start = durations(shape, workers * seconds), time.perf_counter()
    assert len(sweep(time.sleep, times)) == len(times)
    return (time.perf_counter() - start) / max(sum(times) / workers, max(times))


def measure(options):
    if options.measure == "frisky":
        return measure_frisky(options.workers)
    from distributed import Client

    with Client() as client:
        if options.measure == "cpu":
            return measure_cpu(client, options.inputs)
        return measure_sleep(options.measure, options.workers, options.seconds)


def on_a_run(part, workers):
    from tests.loopback.machine import running_machine

    with running_machine() as machine:
        user = machine.session()
        shutil.copy(__file__, user.folder / "measure.py")
        words = ("run", f"--workers={workers}", "measure.py", *sys.argv[1:], f"--measure={part}")
        return json.loads(user.ibstack(*words, timeout=3600).stdout)


def cpu_targets(options):
    from benchmarks.places import show

    cpu = on_a_run("cpu", options.workers)
    with tempfile.TemporaryDirectory() as folder:  # Frisky's workers each leave a dump as they end.
        words = [sys.executable, Path(__file__), *sys.argv[1:], "--measure=frisky"]
        peer = subprocess.run(words, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True, check=False)
    assert peer.returncode == 0, peer.stderr[-2000:]
    cpu["frisky"] = json.loads(peer.stdout.splitlines()[-1])
    rows = [
        ("client.map", PEER_INPUTS, "map"),
        ("Frisky's map", PEER_INPUTS, "frisky"),
        ("sweep", options.inputs, "sweep"),
        ("sweep, with keep", options.inputs, "keep"),
        ("sweep, with all kept already", options.inputs, "resumed"),
        ("sweep", 10 * options.inputs, "tenfold"),
    ]
    lines = [(name, f"{count:,}", f"{cpu[key] * 1e6:,.1f}") for name, count, key in rows]
    show("CPU of client, scheduler and workers", [("", "INPUTS", "MICROSECONDS EACH"), *lines])
    of_map, of_frisky, keeping = cpu["sweep"] / cpu["map"], cpu["sweep"] / cpu["frisky"], cpu["keep"] / cpu["sweep"]
    tenfold, growth = 10 * cpu["tenfold"] / cpu["sweep"], cpu["memory_after"] / cpu["memory"]
    return [
        ("CPU an input, against client.map: at most 1/100", f"1/{1 / of_map:,.0f}", of_map <= 0.01),
        ("The same, against Frisky: under 1", f"1/{1 / of_frisky:,.0f}", of_frisky < 1),
        ("With keep, against without: at most 2", f"{keeping:.2f}", keeping <= 2),
        ("CPU for ten times the inputs: at most 11", f"{tenfold:.1f}", tenfold <= 11),
        ("The scheduler's memory after those, against before: at most 1.02", f"{growth:.3f}", growth <= 1.02),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--inputs", type=int, default=10**6)
    parser.add_argument("--seconds", type=int, default=150, help="of sleep for each worker")
    parser.add_argument("--only", choices=("cpu", *SLEEPS), action="append")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options)))
        return
    from benchmarks.places import show_targets

    parts = options.only or ("cpu", *SLEEPS)
    targets = cpu_targets(options) if "cpu" in parts else []
    for shape in (part for part in parts if part in SLEEPS):
        ratio = on_a_run(shape, options.workers)
        targets.append((f"Wall time of sleeps, {shape}, against the best: at most 1.15", f"{ratio:.3f}", ratio <= 1.15))
    show_targets(targets)


if __name__ == "__main__":
    main()
