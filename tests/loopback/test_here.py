"""Runs whose jobs do not go through the queue: steps of an allocation, and a scheduler on the calling host."""

import pytest

from tests.lab import faults
from tests.lab.faults import assert_nothing_is_left


@pytest.fixture
def allocation(alice):
    """Two nodes of four CPUs, with Alice's shell inside, as after `salloc`. Returns the job's id."""
    shape = ["--nodes=2", "--ntasks-per-node=4", "--mem=8G", "--time=10"]
    job = alice.run("sbatch", "--parsable", *shape, "--job-name=other", "--wrap=sleep 600").stdout.strip()
    alice.variables["SLURM_JOB_ID"] = job
    return job


def test_run_fills_the_allocation_of_its_batch_script(alice):
    alice.write(
        "count.py",
        """
        import os, distributed
        print(*sorted(distributed.Client().run(os.getenv, "IBSTACK_HOST").values()))
        """,
    )
    job = alice.write("job.sh", "#!/bin/bash\nibstack run --here count.py >hosts")
    alice.run("sbatch", "--wait", "--nodes=2", "--ntasks-per-node=2", "--mem=8G", "--time=10", job)
    # The first node keeps a CPU for the scheduler and the client.
    assert (alice.folder / "hosts").read_text() == "n1 n2 n2\n"
    assert alice.status()["reason_code"] == "clients-finished"
    assert_nothing_is_left(alice)


def test_a_run_grows_inside_its_allocation_and_leaves_it_when_it_stops(alice, lab, allocation):
    alice.submit("--here", "--workers", "1")
    alice.ibstack("scale", "6", "--wait")
    assert sorted(node["workers"] for node in alice.status()["nodes"]) == [2, 4]
    assert "has no node with" in alice.ibstack("scale", "9", check=False).stderr
    assert lab.jobs() == ["other RUNNING"]

    faults.runtimes(alice, "agent")[0].kill()
    faults.wait_for_note(alice, "replacing it (1 of 3)")
    faults.wait_for_workers(alice, 6)

    alice.ibstack("stop")
    assert_nothing_is_left(alice)
    assert lab.jobs() == ["other RUNNING"]


def test_a_run_ends_with_its_allocation(alice, allocation):
    alice.submit("--here", "--workers", "1")
    alice.run("scancel", allocation)
    assert_nothing_is_left(alice)
    status = alice.status()
    assert (status["state"], status["reason_code"]) == ("stopped", "cancelled")
    assert "allocation" in status["reason"]


def test_a_scheduler_on_the_calling_host_queues_only_workers(alice, lab):
    # Such a scheduler keeps its scratch folder in TMPDIR. This puts it where the tests look for leftovers.
    (alice.folder / ".scratch").mkdir()
    alice.submit("--set", "scheduler.where=here", env={"TMPDIR": alice.folder / ".scratch"})
    assert [name.split(".")[1] for name in lab.jobs("%j")] == ["workers"]
    assert faults.read_state(alice)["host"] == "login"
    assert alice.client("answer(client.submit(abs, -1).result())") == 1

    faults.runtimes(alice, "scheduler")[0].kill()
    assert_nothing_is_left(alice)
    status = alice.status()
    assert status["state"] == "failed"
    assert "was killed (signal 9)" in status["reason"]
