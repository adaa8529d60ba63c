"""tcp, tls, ucx and tls-ucx side by side. Other options go to both srun and ibstack, such as --partition=NAME."""

import argparse
import shutil
import sys
from pathlib import Path

import ibstack
from benchmarks.places import answer_of, on_any_cluster, show, show_targets
from ibstack.core.units import MIB, format_size

PROTOCOLS = ("tcp", "tls", "ucx", "tls-ucx")
PLACES = {"within a node": 1, "between nodes": 2}
SMALL = "1024"


def messages(session, nodes, options):
    results, source = {}, session.folder / "source"
    # The image's own copy of ibstack is as old as the image.
    shutil.copytree(Path(ibstack.__file__).parent, source / "ibstack", dirs_exist_ok=True)
    python = ["env", f"PYTHONPATH={source}", "python"]
    # ucx:// spins, and would slow the others in its process.
    for protocols in (["tcp", "tls", "tls-ucx"], ["ucx"]):
        folder = session.run("mktemp", "--directory", "--tmpdir=.").stdout.strip()
        shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--cpus-per-task=2", "--mem=4G", "--time=10"]
        container = ["apptainer", "--quiet", "exec", session.lab.image, *python, "benchmarks/pingpong.py"]
        results |= answer_of(session, "srun", *shape, *options, *container, folder, *protocols)
    return results


def workloads(session, nodes, protocol, options):
    shape = ["--workers=2", f"--workers-per-node={2 // nodes}", "--memory-per-worker=4GiB", "--exclusive", "--time=15m"]
    return answer_of(session, "ibstack", "run", *shape, f"--protocol={protocol}", *options, "benchmarks/workloads.py")


def show_messages(place, results):
    rows = [
        ("", *PROTOCOLS),
        ("round trip of 1 KiB", *(f"{results[p]['seconds'][SMALL] * 1e6:.0f} us" for p in PROTOCOLS)),
    ]
    for size in results["tcp"]["seconds"]:
        rates = (f"{2 * int(size) / results[p]['seconds'][size] / MIB:,.0f} MiB/s" for p in PROTOCOLS)
        rows.append((format_size(int(size)), *rates))
    show(f"Messages {place}", [*rows, ("idle CPU", *(f"{results[p]['idle']:.2%}" for p in PROTOCOLS))])


def targets(results):
    def gain(place, peer, size):
        return results[place][peer]["seconds"][size] / results[place]["tls-ucx"]["seconds"][size]

    for size in (8 * MIB, 64 * MIB):
        for peer, wanted in (("tls", 5), ("tcp", 2)):
            ratio = gain("within a node", peer, str(size))
            yield f"{format_size(size)} within a node, {wanted}x {peer}", f"{ratio:.2f}x", ratio >= wanted
    worst = min(gain(place, "tls", size) for place in PLACES for size in results[place]["tls"]["seconds"])
    yield "any size anywhere, at least 0.9x tls", f"{worst:.2f}x", worst >= 0.9
    small = max(1 / gain(place, "tls", SMALL) for place in PLACES)
    yield "small round trip, at most 1.1x tls", f"{small:.2f}x", small <= 1.1
    idle = max(results[place]["tls-ucx"]["idle"] for place in PLACES)
    yield "idle CPU under 0.1%", f"{idle:.3%}", idle < 0.001


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages-only", action="store_true", help="leave out the transpose and the shuffle")
    own, options = parser.parse_known_args(arguments)
    with on_any_cluster() as session:
        results = {}
        for place, nodes in PLACES.items():
            results[place] = messages(session, nodes, options)
            show_messages(place, results[place])
        show_targets(targets(results))
        if rate := results["within a node"]["tls-ucx"]["kernel copy"]:
            print(f"\nOne core copies 64 MiB through the kernel at {rate / MIB:,.0f} MiB/s. That bounds shared memory.")
        for place, nodes in () if own.messages_only else PLACES.items():
            times = [workloads(session, nodes, protocol, options) for protocol in PROTOCOLS]
            show(
                f"Two workers {place}",
                [("", *PROTOCOLS), *((name, *(f"{t[name]:.2f} s" for t in times)) for name in times[0])],
            )


if __name__ == "__main__":
    main(sys.argv[1:])
