"""A run ends cleanly under the real scancel, and leaves its neighbours alone. tests/loopback has the other endings."""

import json

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import Computation, assert_clean_end, nodes

pytestmark = pytest.mark.slow


def test_neighbours_share_a_node_and_stop_alone(alice, bob, lab):
    """Two runs of one name and user, and another user's, all wanting the same ports and scratch folder."""
    twin, scratch = lab.session(), lab.folder / f"scratch-{alice.folder.name}"
    scratch.mkdir()
    scratch.chmod(0o1777)
    options = ["--name", "same", "--memory-per-worker", "1GB", "--set", f"scratch={scratch}"]
    options += ["--set", "scheduler.port=8786", "--set", "scheduler.options=-wn1", "--set", "slurm.options=-wn1"]
    sessions = (alice, twin, bob)
    assert len({session.submit(*options)["address"] for session in sessions}) == 3
    ports = [json.loads(session.ibstack("dashboard", "--json").stdout)["port"] for session in sessions]
    assert (ports[0], len(set(ports))) == (8787, 3)
    assert lab.jobs("%N") == ["n1"] * 6

    busy = Computation(alice)
    assert alice.ibstack("stop").stdout == "Stopped run same.\n"
    assert busy.finish() is None
    assert alice.ibstack("stop").stdout == "Run same had already stopped: you stopped it.\n"
    assert lab.jobs("%T") == ["RUNNING"] * 4
    for session in (twin, bob):
        assert session.client("answer(client.submit(os.getcwd).result())") == str(session.folder)
        session.ibstack("stop", "--all")
    assert_clean_end(alice, "you stopped it")
    assert list(scratch.iterdir()) == []


def test_plain_scancel_of_every_job(alice):
    """It also kills squashfuse, which takes the image away from a container that is shutting down."""
    alice.submit(*nodes(2, 2))
    alice.run("scancel", *faults.jobs(alice, "workers"), *faults.jobs(alice, "scheduler"))
    assert_clean_end(alice, "the scheduler's job was cancelled")


def test_nothing_that_a_task_starts_outlives_its_container(alice):
    """tests/loopback has the same for a run with no container, whose processes are found another way."""
    alice.submit()
    alice.client("""
        import subprocess
        answer(client.submit(subprocess.call, ["setsid", "--fork", "tail", "-F", os.getcwd() + "/x"]).result())
    """)
    eventually(lambda: alice.lab.processes(f"tail -F {alice.folder}/x"))
    alice.ibstack("stop")
    faults.assert_nothing_is_left(alice, 20)
