"""RDMA with no image and in a foreign one, over a real verbs device."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.lab import environments
from tests.lab.accounts import ALICE
from tests.lab.guest import GUEST_MARKS

pytestmark = [*GUEST_MARKS, pytest.mark.slow]
TWO_NODES = ("--workers", "2", "--workers-per-node", "1", "--exclusive", "--dashboard", "off")
# Half of the shards change nodes, and the nodes' TCP goes over loopback.
SHUFFLE = """
import dask.array, distributed, json, os, pathlib

def count(name):
    return int(pathlib.Path("/sys/class", name).read_text())

def counts():
    return count("infiniband/rxe0/ports/1/hw_counters/sent_pkts") * 4096, count("net/lo/statistics/tx_bytes")

def places():
    maps = [line.split()[-1] for line in open("/proc/self/maps")]
    folders = {os.path.dirname(file) for file in maps if any(f"/lib{n}." in file for n in ("ucp", "ucs", "ibverbs"))}
    return os.path.basename(os.getenv("APPTAINER_CONTAINER", "")), *folders

client = distributed.Client()
rows = dask.array.ones((8, 16 * 2**14), chunks=(1, -1)).persist()
distributed.wait(rows)
before = counts()
assert rows.rechunk((8, 2**14), method="p2p").sum().compute() == rows.size
shares = [(after - earlier) / (rows.nbytes / 2) for after, earlier in zip(counts(), before)]
print(json.dumps([*shares, *set(client.run(places).values())]))
"""
PREFLIGHT = """
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import preflight, try_devices
network = Network.resolve(Spec(rdma="{rdma}"), "workers")
print(network.summary, *((check.detail for check in try_devices(network)) if network.policy.ports else preflight(network)), sep="\\n")
"""


@pytest.mark.parametrize("kind", ["no-image", "foreign-image", "own-ucx"])
def test_a_run_moves_its_shuffle_over_verbs(guest, kind):
    """The first two have no UCX, and borrow that of the image which ibstack.yaml names."""
    borrowed = f"{guest.folder}/home/cache/ucx-"
    if kind == "no-image":
        options, container, folder = ["--image", "none", "--python-env", environments.on_system_python()], "", borrowed
    elif kind == "foreign-image":
        options, container, folder = ["--image", environments.foreign_sandbox(), "--contain"], "foreign", borrowed
    else:
        options, container, folder = ["--python-env", environments.mpi()], "image", f"{environments.mpi()}/lib"
    result = guest.run("ibstack", "run", *TWO_NODES, "--rdma", "require", *options, "python", "-c", SHUFFLE)
    over_verbs, over_tcp, *places = json.loads(result.stdout.splitlines()[-1])
    print("Of the shuffle's bytes between nodes, over verbs and over TCP:", over_verbs, over_tcp, places)
    assert over_verbs >= 0.9 and over_tcp <= 0.1
    [(found_container, found_folder)] = places  # One stack, and the same on both nodes.
    assert found_container == container and found_folder.startswith(folder)


def test_the_nodes_own_ucx_is_used_and_with_none_one_line_says_how_to_get_it(booted_guest):
    def preflight(rdma="auto", **variables):
        variables["PYTHONPATH"] = booted_guest.files / "runtime"
        user = ["setpriv", f"--reuid={ALICE}", "env", *(f"{name}={value}" for name, value in variables.items())]
        words = [*user, "/usr/bin/python3", "-c", PREFLIGHT.format(rdma=rdma)]
        return booted_guest.as_root(shlex.join(words), check=False)

    summary, advice = preflight().stdout.splitlines()
    assert summary == "TCP on ib0 (no RDMA: no UCX can be used, as the system has none)"
    assert "For RDMA, run `ibstack build` once" in advice
    assert "RDMA is required, but no UCX can be used" in preflight("require").stderr

    # As a site's module would put it on the loader's path. MOFED's own packages cannot be had here.
    module = Path(sys.base_prefix, "lib")
    result = preflight(LD_LIBRARY_PATH=module)
    assert result.stdout.startswith("RDMA on rxe0:1"), result.stdout + result.stderr
    assert f"from {module}" in result.stdout and "data went over rc_verbs/rxe0:1" in result.stdout
