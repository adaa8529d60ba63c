"""Slurm's commands from where a site allows them, and jobs of several nodes."""

import re

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes
from tests.lab.ssh import ssh_server

pytestmark = pytest.mark.slow

# One number on each worker, which nobody could compute again.
SCATTER = """
    held = [client.scatter(10**i, workers=[worker]) for i, worker in enumerate(client.nthreads())]
    client.publish_dataset(held=held)
    answer(len(held))
"""
GATHER = "answer(sum(client.gather(client.get_dataset('held'))))"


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
