"""Defaults that need a container, a second account or the real Slurm to show."""

import shutil

import pytest

from tests.images.people import make_keys
from tests.images.small import small_image
from tests.lab import faults
from tests.lab.cluster import eventually

pytestmark = pytest.mark.slow


def test_a_signature_holds_for_the_bytes_that_the_nodes_run(alice, lab):
    key, public = make_keys(alice, "site")
    store = ["--store", alice.folder / "store", "--name", "site", "--key", key]
    signed = alice.ibstack("images", "publish", lab.image, *store).stdout.strip()
    alice.run("install", "-m", "644", signed, "mine.sif")
    alice.submit("--image", "./mine.sif", "--trusted-keys", public)
    assert alice.ibstack("exec", "--", "echo", "in").stdout == "in\n"

    shutil.copyfile(small_image(lab.folder), alice.folder / "mine.sif")
    assert "has changed since its signature was checked" in alice.ibstack("exec", "--", "true", check=False).stderr
    alice.ibstack("scale", "2")
    faults.wait_for_note(alice, "no longer the file whose signature was checked")
    assert alice.client("answer(client.submit(abs, -1).result())") == 1


def test_a_prologues_folder_is_the_tasks_folder_in_the_image(alice, bob):
    bob.folder.chmod(0o755)
    bob.write("in.txt", "the job's")
    alice.write("in.txt", "the caller's")
    alice.submit("--prologue", f"cd {bob.folder}")
    assert alice.client("answer(client.submit(lambda: open('in.txt').read()).result())") == "the job's"


def test_a_groups_folder_takes_one_step(alice, bob):
    bob.run("sh", "-c", "chmod 755 .; echo 'workers: 3' >ibstack.yaml")
    refused = alice.ibstack("config", cwd=bob.folder, check=False)
    assert (refused.returncode, "belongs to ibstack-bob" in refused.stderr) == (2, True)
    assert '"workers": 3' in bob.ibstack("config", "--json").stdout
    alice.ibstack("trust", bob.folder)
    assert '"workers": 3' in alice.ibstack("config", "--json", cwd=bob.folder).stdout


def test_a_job_waits_for_the_partition_that_can_take_it(alice, lab):
    with faults.partition(lab, "short", "MaxTime=5"), faults.partition(lab, "long"):
        other = faults.occupy(alice, 3, "--partition=long")
        alice.ibstack("submit", "--partition", "short,long", "--time", "30m", "--exclusive")
        eventually(lambda: faults.read_state(alice))
        alice.run("sleep", "50")  # Longer than a hopeless job is given.
        print(lab.jobs("%j %T %P %r"))
        assert alice.status()["state"] == "pending"
        alice.run("scancel", other)
        faults.wait_for_workers(alice, 1)


def test_nodes_that_cannot_write_the_runs_folder_name_runs_dir(alice, lab):
    alice.ibstack("submit", "--set", "scheduler.options=--hold")
    (faults.run_directory(alice) / "logs").chmod(0o500)
    alice.run("scontrol", "release", *faults.jobs(alice, "scheduler", "PENDING"))
    eventually(lambda: alice.status()["state"] == "failed")
    status = alice.status()
    assert ("Prolog" in status["reason"], "runs_dir" in status["notes"][-1]) == (False, True), status


def test_a_scheduler_hands_over_while_its_workers_queue(alice, lab):
    with faults.partition(lab, "brief", "MaxTime=1"):
        alice.ibstack("submit", "--partition", "brief", "--time", "1m", "--set", "slurm.options=--hold")
        (first,) = eventually(lambda: faults.jobs(alice, "scheduler"))
        (held,) = faults.jobs(alice, "workers", "PENDING")
        eventually(lambda: faults.jobs(alice, "scheduler").keys() - {first}, 120)
        alice.run("scontrol", "release", held)
        assert alice.client("answer(client.submit(abs, -1).result())") == 1
