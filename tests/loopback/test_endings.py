"""Every way to end a run gives its nodes back."""

import shutil
import time

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_clean_end, assert_nothing_is_left, nodes


@pytest.mark.slow
def test_client_shutdown(alice):
    alice.submit(*nodes(2))
    alice.client("client.shutdown(); answer(0)")
    assert_clean_end(alice, "a client shut it down")


@pytest.mark.parametrize(
    ("role", "reason"),
    [
        pytest.param("scheduler", "the scheduler's job was cancelled", marks=pytest.mark.slow),
        ("workers", "its worker jobs were cancelled"),
    ],
    ids=["scheduler", "workers"],
)
def test_plain_scancel(alice, role, reason):
    alice.submit(*nodes(2, 2))
    alice.run("scancel", *faults.jobs(alice, role))
    assert_clean_end(alice, reason)


@pytest.mark.slow
def test_idle_timeout_starts_with_the_workers_and_waits_for_clients(alice):
    alice.ibstack("submit", "--idle-timeout", "4s", "--set", "slurm.options=--hold")
    eventually(lambda: faults.read_state(alice))
    client = alice.start(*alice.client_words("time.sleep(6); answer(client.submit(abs, -1).result())"))
    time.sleep(6)
    alice.run("scontrol", "release", *faults.jobs(alice, "workers", "PENDING"))
    assert client.communicate(timeout=90)[0] == "1\n"
    assert_clean_end(alice, "it had no client for 4s (idle_timeout)")


@pytest.mark.slow
def test_idle_timeout_when_no_client_comes(alice):
    alice.ibstack("submit", "--idle-timeout", "2s", "--set", "slurm.options=--begin=now+8")
    assert_clean_end(alice, "it had no client for 2s (idle_timeout)")
    assert faults.read_state(alice)["ready"]


@pytest.mark.slow
def test_removed_run_directory_ends_the_run(alice):
    shutil.rmtree(alice.submit()["directory"])
    assert_nothing_is_left(alice)


@pytest.mark.slow
def test_missing_empty_and_stale_files(alice):
    alice.submit("--name", "frail")
    run = faults.run_directory(alice)
    (run / "jobs.json").unlink()
    (run / "state.json").write_text("")
    (run / "requests/0-0.request").write_text("")
    assert alice.status()["state"] in ("starting", "running")
    assert alice.client("answer(client.submit(abs, -1).result())") == 1
    assert alice.status()["state"] == "running"

    (run / "run.json").write_text("")
    damaged = alice.ibstack("status", check=False)
    assert (damaged.returncode, damaged.stderr.count("run.json is missing or damaged")) == (1, 1)
    alice.ibstack("stop", "frail")
    assert_nothing_is_left(alice)


@pytest.mark.slow
def test_a_name_used_again_has_nothing_of_the_old_run(alice):
    old = alice.submit("--name", "again")
    faults.runtimes(alice, "scheduler")[0].kill()  # which leaves its scheduler file
    assert_nothing_is_left(alice)
    new = alice.submit("--name", "again")
    assert new["address"] != old["address"]
    assert alice.client("answer(client.scheduler.address)") == new["address"]
    listed = alice.status("--all")
    assert [(run["name"][:6], run["state"]) for run in listed] == [("again.", "failed"), ("again", "running")]
    assert alice.status("--prune", "1h") == {"removed": []}
    assert alice.status("--prune", "0") == {"removed": [listed[0]["name"]]}
    assert [path.name for path in alice.folder.glob(".home/runs/*")] == ["again"]
