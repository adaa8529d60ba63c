"""scale, adapt, and Slurm's commands from where a site allows them."""

import re

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes
from tests.lab.ssh import ssh_server

# One number on each worker, which nobody could compute again.
SCATTER = """
    held = [client.scatter(10**i, workers=[worker]) for i, worker in enumerate(client.nthreads())]
    client.publish_dataset(held=held)
    answer(len(held))
"""
GATHER = "answer(sum(client.gather(client.get_dataset('held'))))"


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
    # From inside a container, which has no Slurm.
    total = alice.client("""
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
def test_remote_commands_where_compute_nodes_may_not_call_slurm(alice, lab):
    """The ssh is real. The site's ban is a wrapper, since to munge the lab's nodes are all one host."""
    programs = {"submit": "sbatch", "cancel": "scancel", "queue": "squeue", "control": "scontrol", "info": "sinfo"}
    options = ["--partition", "unlisted", "--runs-dir", f"{alice.folder}/it's a *folder*; (really)"]
    for key, program in programs.items():
        ban = f'if [ "$HOSTNAME" != login ]; then echo {program} >>{alice.folder}/banned; exit 1; fi'
        alice.write(f"bin/{program}", f'#!/bin/bash\n{ban}\nexec /usr/bin/{program} "$@"\n', 0o755)
        options += ["--set", f"slurm.{key}_command=ssh login {program}"]
    with faults.partition(lab, "unlisted", "Hidden=YES"), ssh_server(alice):
        alice.submit(*options)
        alice.ibstack("scale", "2", "--wait")
        faults.runtimes(alice, "scheduler")[0].kill()
        eventually(lambda: not lab.jobs())
    assert not (alice.folder / "banned").exists()


def test_submitting_from_inside_a_job(alice):
    inner = "ibstack submit --wait --workers 2 --workers-per-node 1 --memory-per-worker 1GB --nodes-per-job 2"
    outer = ["--wait", "--array=5", "--ntasks=3", "--mem-per-cpu=100", "--gres=gpu:1", "--output=outer.log"]
    alice.run("sbatch", *outer, f"--wrap=srun --ntasks=1 --cpu-bind=none {inner}")
    assert alice.client("answer(list(client.run(os.getenv, 'CUDA_VISIBLE_DEVICES').values()))") == [None, None]


@pytest.mark.slow
def test_job_of_several_nodes(alice):
    alice.submit(*nodes(2), "--nodes-per-job", "2")
    ((first, hosts),) = faults.jobs(alice, "workers").items()
    assert re.fullmatch(r"n\[\d[-,]\d\]", hosts)
    assert len({node["host"] for node in alice.status()["nodes"]}) == 2

    faults.runtimes(alice, "agent")[0].kill()
    faults.wait_for_note(alice, "replacing it (1 of 3)")
    eventually(lambda: set(faults.jobs(alice, "workers")) - {first} and first not in faults.jobs(alice, "workers"))
    faults.wait_for_workers(alice, 2)

    assert alice.client(SCATTER) == 2
    alice.ibstack("scale", "1", "--wait")
    eventually(lambda: len(faults.runtimes(alice, "agent")) == 1)
    assert alice.client(GATHER) == 11
    alice.run("scancel", *faults.jobs(alice, "workers"))
    assert_nothing_is_left(alice)
    assert alice.status()["reason"] == "its worker jobs were cancelled"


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
