"""Where a benchmark runs, and how it is watched."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ibstack.cli.output import table
from tests.lab import accounts
from tests.lab.cluster import Session, running_cluster

LEAST_FREE_MEMORY = 3 * 2**30


class _OwnCluster(Session):
    def _command(self, words, env):
        return list(map(str, words))


def is_lab(session):
    return not isinstance(session, _OwnCluster)


@contextmanager
def in_lab(**settings):
    """An ordinary user of the lab, with the benchmarks in the working folder."""
    accounts.make_accounts()
    with running_cluster(accounts.built_image(), **settings) as lab:
        session = lab.session()
        shutil.copytree(Path(__file__).parent, session.folder / "benchmarks")
        # For a driver that needs Dask and ibstack on the login node. The lab's users may not reach the checkout.
        for part in ("ibstack", "slurm", "containers"):
            shutil.copytree(accounts.REPOSITORY / part, lab.folder / "checkout" / part)
        yield session


@contextmanager
def on_any_cluster(**lab_settings):
    """The site's Slurm, with the user's settings and image; else the lab."""
    if not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True, check=False).returncode:
        with in_lab(**lab_settings) as session:
            yield session
        return
    with tempfile.TemporaryDirectory(prefix="ibstack-bench-", dir=Path.home()) as folder:
        shutil.copytree(Path(__file__).parent, Path(folder, "benchmarks"))
        site = type("Site", (), {"variables": dict(os.environ)})()
        site.image = subprocess.check_output(["ibstack", "build"], text=True).strip()
        yield _OwnCluster(site, "", Path(folder), {})


def answer_of(session, *words):
    """The last line of JSON that a command prints."""
    result = session.run(*words, check=False, timeout=None)
    if result.returncode:
        sys.exit(f"{result.stderr}\nThis measurement failed: {shlex.join(map(str, words))}")
    return json.loads([line for line in result.stdout.splitlines() if line.startswith("{")][-1])


def node_processes(lab, hosts):
    """All that jobs run on these nodes, which the lab tells apart by their network namespaces."""
    daemons = [process for process in lab.processes("slurmd -N") if process.cmdline()[-1] in hosts]
    spaces = {os.readlink(f"/proc/{daemon.pid}/ns/net") for daemon in daemons}
    found = []
    for process in lab.processes():
        with suppress(OSError):
            if process not in daemons and os.readlink(f"/proc/{process.pid}/ns/net") in spaces:
                found.append(process)
    return found


def _total(processes, measure):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def cpu_seconds(processes):
    return _total(processes, lambda process: sum(process.cpu_times()[:4]))


def proportional_memory(processes):
    return _total(processes, lambda process: process.memory_full_info().pss)


@contextmanager
def memory_guard(lab):
    """Ends the lab's jobs before the machine runs short. Yields the least that was free, in a list."""
    finished, least = threading.Event(), [psutil.virtual_memory().available]

    def watch():
        while not finished.wait(0.2) and least[0] >= LEAST_FREE_MEMORY:
            least[0] = min(least[0], psutil.virtual_memory().available)
        if least[0] < LEAST_FREE_MEMORY:
            print("Stopping: less than 3 GiB of memory is free.", file=sys.stderr)
            for process in lab.processes("python"):
                with suppress(psutil.Error):
                    process.kill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield least
    finally:
        finished.set()


def show(title, rows):
    print(f"\n{title}\n{table(rows)}", flush=True)


def show_targets(targets):
    """Each is a description, the figure, and whether it meets the target."""
    show("Targets", [(name, figure, "met" if met else "MISSED") for name, figure, met in targets])
