"""`ibstack doctor --run` where it ends early. tests/cluster has all of it, and tests/verbs has it over RDMA."""

import json

import pytest

SMALL = ("doctor", "--run", "--workers-per-node", "1", "--memory-per-worker", "512MiB")


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_a_run_that_cannot_start_fails_with_its_cause_and_leaves_no_job(alice, lab):
    result = alice.ibstack(*SMALL, "--json", "--prologue", "echo no such module; exit 1", check=False)
    report = json.loads(result.stdout)
    assert (result.returncode, "no such module" in report["checks"][0]["detail"]) == (1, True), report
    assert list(statuses(report).values()) == ["failed", *["skipped"] * 5, "ok"]
    lab.wait_until_empty()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--run", "--job"], "separate checks"),
        (["--run", "--baseline", "ucx"], "give tls or tcp"),
        (["--run", "--baseline", "tcp", "--require-authentication"], "has no authentication"),
        (["--run", "--bundle", "absent/site.json"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_job(alice, lab, words, message):
    result = alice.ibstack("doctor", *words, check=False)
    assert (result.returncode, message in result.stderr, lab.jobs()) == (2, True, [])
