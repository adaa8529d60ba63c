"""scale, adapt and min_workers."""

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import nodes

# One number on each worker, which nobody could compute again.
SCATTER = """
    held = [client.scatter(10**i, workers=[worker]) for i, worker in enumerate(client.nthreads())]
    client.publish_dataset(held=held)
    answer(len(held))
"""


def test_scale_grows_and_shrinks_without_losing_data(alice):
    alice.submit(*nodes(1, 2), "--prologue", "export FROM_PROLOGUE=yes$FROM_PROLOGUE")
    too_many = alice.ibstack("scale", "600", check=False)
    assert (too_many.returncode, too_many.stderr.count("has room for 3 such nodes")) == (2, 1)
    assert "6 workers ready." in alice.ibstack("scale", "6", "--wait").stdout
    assert len(faults.jobs(alice, "workers")) == 3
    assert alice.client("answer(list(client.run(os.getenv, 'FROM_PROLOGUE').values()))") == ["yes"] * 6
    assert alice.client(SCATTER) == 6

    alice.ibstack("scale", "3", "--wait")
    eventually(lambda: len(faults.jobs(alice, "workers")) == 2)
    assert sorted(node["workers"] for node in alice.status()["nodes"]) == [1, 2]

    alice.ibstack("scale", "0")
    faults.wait_for_note(alice, "no other worker can take over")
    # From a client that cannot call Slurm, as in a container.
    total = alice.client("""
        os.environ["PATH"] = "/nowhere"
        cluster = ibstack.Cluster.attach()
        cluster.scale(1)
        while [node.node[:2] for node in cluster.status().nodes] != ["2."]:
            time.sleep(0.2)
        answer(sum(client.gather(client.get_dataset('held'))))
    """)
    assert total == 111111
    eventually(lambda: len(faults.jobs(alice, "workers")) == 1)
    assert alice.ibstack("logs", "--errors").stdout == ""


@pytest.mark.slow
def test_adapt_follows_the_load_without_flapping(alice):
    submissions = faults.recorder(alice, "sbatch")
    alice.submit("--adapt", "0:4", "--workers-per-node", "2", "--exclusive", "--set", "adapt_wait=6s")
    assert faults.jobs(alice, "workers") == {}
    # Bursts, with gaps shorter than adapt_wait.
    sizes = alice.client("""
        backlog = client.map(time.sleep, [1] * 500, pure=False)
        client.wait_for_workers(4)
        first = set(client.nthreads())
        del backlog
        for _ in range(2):
            time.sleep(2)
            backlog = client.map(time.sleep, [1] * 500, pure=False)
            time.sleep(3)
            del backlog
        answer([len(first), set(client.nthreads()) == first])
    """)
    assert sizes == [4, True]
    faults.wait_for_workers(alice, 0)
    eventually(lambda: faults.jobs(alice, "workers") == {})
    assert len([call for call in submissions() if "workers.sbatch" in call[2]]) <= 2
    assert alice.status()["state"] == "running"


@pytest.mark.slow
def test_min_workers_begins_early_and_polls_are_single_calls_that_back_off(alice):
    polls = faults.recorder(alice, "squeue")
    other = faults.occupy(alice, 2)
    status = alice.submit(*nodes(3), "--min-workers", "1")
    assert (status["state"], status["workers"], status["expected_workers"]) == ("running", 1, 3)
    assert alice.client("answer(client.submit(abs, -1).result())") == 1

    def from_login():
        return [words for _, host, words in polls() if host == "login"]

    before = len(from_login())
    assert "2 worker jobs are pending: the nodes are busy" in alice.status()["reason"]
    assert len(from_login()) == before + 1

    def scheduler_polls():
        return [float(when) for when, host, words in polls() if host != "login" and "--states=all" in words]

    times = eventually(lambda: len(times := scheduler_polls()) >= 6 and times)
    assert times[-1] - times[-2] > 4
    alice.run("scancel", other)
    faults.wait_for_workers(alice, 3)
