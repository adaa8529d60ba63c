"""Faults at the start that need an image, or Slurm's own forecast. tests/loopback has the others."""

import os
import re
import shutil

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes

pytestmark = pytest.mark.slow


def test_bad_image_on_the_workers_fails_connect(alice, lab):
    image = alice.folder / "image.sif"
    try:
        os.link(lab.image, image)
    except OSError:
        shutil.copy(lab.image, image)
    alice.ibstack("submit", *nodes(2), "--image", image, "--set", "slurm.options=--hold")
    eventually(lambda: faults.read_state(alice))
    image.unlink()
    alice.write("image.sif", "not an image")
    client = alice.start(*alice.client_words(""))
    alice.run("scontrol", "release", ",".join(faults.jobs(alice, "workers", "PENDING")))
    errors = client.communicate(timeout=60)[1]
    assert re.search(
        r"on n\d failed because its container or its Python did not start: its script exited with status 255", errors
    )
    assert re.search(r"(?m)^  \| FATAL", errors)
    assert_nothing_is_left(alice)


def test_pending_job_says_why_and_ctrl_c_leaves_the_run_up(alice):
    other = faults.occupy(alice, 4)
    waiting = alice.start("ibstack", "submit", "--wait", "--name", "patient")
    while "Slurm expects a start at" not in (line := waiting.stderr.readline()):
        assert line
    assert "the scheduler's job is pending: the nodes are busy (Resources)" in line
    status = alice.status()
    assert status["state"] == "pending"
    assert re.search(r"nodes are busy \(Resources\); Slurm expects a start at \d{4}-", status["reason"])

    faults.interrupt(waiting)
    assert "End it with `ibstack stop patient`" in waiting.communicate()[1]
    assert waiting.returncode == 130
    alice.run("scancel", other)
    faults.wait_for_workers(alice, 1)
