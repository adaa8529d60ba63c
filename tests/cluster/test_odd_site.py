"""A cluster of its own: small arrays, no periodic scheduling, a small disk, and a controller that goes away."""

import pytest

from tests.lab import accounts, faults
from tests.lab.cluster import eventually, running_cluster
from tests.lab.faults import Computation, assert_nothing_is_left, nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def disk(image):
    with faults.small_disk() as folder:
        yield folder


@pytest.fixture(scope="module")
def lab(image, disk):
    """By default a met dependency waits for Slurm's next pass, 30 or 60 s apart. Here that pass never comes."""
    accounts.require("slurmctld", "slurmd", "munged", "gcc", "ip")
    passes = "sched_interval=86400,bf_interval=10800"
    with running_cluster(image, SCHEDULER_PARAMETERS=passes, EXTRA_CONF="MaxArraySize=2\nMessageTimeout=2") as cluster:
        yield cluster


def test_workers_start_without_slurms_next_pass_in_arrays_of_the_sites_size(alice, lab):
    alice.ibstack("submit", *nodes(3), "--set", "scheduler.options=--hold")
    assert sorted(lab.jobs("%K")) == ["0", "0", "1", "N/A"]
    alice.run("scontrol", "release", *faults.jobs(alice, "scheduler", "PENDING"))
    assert len(faults.wait_for_workers(alice, 3)["nodes"]) == 3


def test_controller_outage(alice, lab):
    alice.submit(*nodes(2))
    computation = Computation(alice)
    with faults.controller_down(lab):
        status = alice.status()
        assert (status["state"], status["workers"]) == ("running", 2)
        assert "Slurm does not answer squeue" in status["notes"][-1]
        for words in (["submit"], ["scale", "3"]):
            refused = alice.ibstack(*words, check=False)
            assert (refused.returncode, refused.stderr.count("try again when `sinfo` works")) == (1, 1), refused.stderr
        faults.runtimes(alice, "agent")[0].kill()
        faults.wait_for_note(alice, "Could not replace 1 worker")
    faults.wait_for_workers(alice, 2)
    computation.assert_right()

    with faults.controller_down(lab):
        assert "has been told to end" in alice.ibstack("stop", check=False).stderr
    assert_nothing_is_left(alice, 120)
    assert alice.status()["state"] == "stopped"


def test_full_disk(alice, lab, disk):
    alice.submit("--set", f"runs_dir={disk}")
    with faults.disk_full(disk):
        for words in (["submit", "--set", f"runs_dir={disk}"], ["scale", "2"]):
            refused = alice.ibstack(*words, check=False)
            assert (refused.returncode, refused.stderr.count("No space left on device")) == (1, 1), refused.stderr
        assert alice.client("answer(client.submit(abs, -1).result())") == 1
        status = alice.status()
        assert (status["state"], status["workers"]) == ("running", 1)
        assert "disk is full" in status["notes"][-1]
        alice.ibstack("stop")
        assert_nothing_is_left(alice)
        assert [(run["state"], run["reason"]) for run in alice.status("--all")] == [("stopped", "you stopped it")]


def test_disk_that_fills_before_the_scheduler_starts(alice, disk):
    alice.ibstack("submit", "--set", f"runs_dir={disk}", "--set", "scheduler.options=--hold")
    with faults.disk_full(disk):
        alice.run("scontrol", "release", *faults.jobs(alice, "scheduler", "PENDING"))
        eventually((faults.run_directory(alice) / "end.json").exists)
        assert_nothing_is_left(alice)
        status = alice.status()
    assert status["state"] == "failed"
    assert "disk is full" in status["reason"]
