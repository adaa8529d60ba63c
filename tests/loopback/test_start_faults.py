"""What can go wrong between `submit` and ready workers."""

import os
import re
import signal

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes

ON_WORKERS = 'if [ -n "$SLURM_ARRAY_TASK_ID" ]; then {}; fi'


@pytest.mark.parametrize(
    ("options", "reason", "log_line"),
    [
        (["--config", "ib7.yaml"], "no usable interface matches ib7", "ib7"),
        (
            ["--prologue", ON_WORKERS.format("ls /absent")],
            "in its prologue: its script exited with status 2",
            "/absent",
        ),
        pytest.param(
            ["--prologue", ON_WORKERS.format("echo bye; exit 0")], "in its prologue", "bye", marks=pytest.mark.slow
        ),
        (["--prologue", "ls /absent"], "failed in its prologue", "/absent"),
    ],
    ids=["interface", "prologue", "prologue that exits", "every prologue"],
)
def test_crash_at_start_fails_the_wait(alice, options, reason, log_line):
    alice.write("ib7.yaml", "interface: {workers: ib7}")
    result = alice.ibstack("submit", *nodes(2), "--wait", *options, check=False)
    assert result.returncode == 1
    assert re.search(rf"Error: run \S+ failed: .* on n\d .*{reason}", result.stderr), result.stderr
    assert re.search(rf"(?m)^  \| .*{log_line}", result.stderr), result.stderr
    assert_nothing_is_left(alice)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["scheduler", "workers"])
def test_reason_that_cannot_clear_is_an_error(alice, role):
    """The site's wrapper asks for more time than the partition has, which no check before queueing can know."""
    script = f"""#!/bin/bash
        if [[ $* = *{role}.sbatch* ]]; then set -- "${{@/#--time=*/--time=600}}"; fi
        exec sbatch "$@"
    """
    wrapper = alice.write("wrapper", script, 0o755)
    result = alice.ibstack("submit", "--wait", "--set", f"slurm.submit_command={wrapper}", check=False)
    assert result.returncode == 1
    assert "can never start: its time is over the partition's limit (PartitionTimeLimit)" in result.stderr
    assert_nothing_is_left(alice)


def test_sbatch_that_fails_halfway(alice):
    result = alice.ibstack("submit", "--set", "slurm.options=--licenses=absent", check=False)
    assert "Invalid license specification" in result.stderr
    assert "nothing was left queued" in result.stderr
    assert_nothing_is_left(alice)
    assert list(alice.folder.glob(".home/runs/[!.]*")) == []


@pytest.mark.parametrize("slow", ["scheduler", "workers"])
def test_ctrl_c_during_submission(alice, slow):
    script = f"""#!/bin/bash
        if [[ $* = *{slow}.sbatch* ]]; then
            touch reached
            until [ -e interrupted ]; do sleep 0.1; done
        fi
        exec sbatch "$@"
    """
    wrapper = alice.write("wrapper", script, 0o755)
    submitting = alice.start("ibstack", "submit", "--set", f"slurm.submit_command={wrapper}")
    eventually((alice.folder / "reached").exists)
    faults.interrupt(submitting)
    alice.write("interrupted", "")
    assert "What was queued has been cancelled" in submitting.communicate()[1]
    assert submitting.returncode == 130
    assert_nothing_is_left(alice)
    assert list(alice.folder.glob(".home/runs/[!.]*")) == []


@pytest.mark.slow
def test_run_outlives_the_login(alice):
    waiting = alice.start("ibstack", "submit", "--wait")
    assert waiting.stdout.readline().startswith("Submitted run")
    os.killpg(waiting.pid, signal.SIGHUP)
    waiting.communicate()
    assert waiting.returncode == -signal.SIGHUP
    assert alice.client("answer(client.submit(sum, [1, 2]).result())") == 3
