"""Sites share images, so a command of one version meets an image of another."""

import json
import shutil

import pytest

from tests.lab import accounts, faults
from tests.release.checkout import released_image, released_variables
from tests.release.record import RECORDED
from tests.release.surface import fields, lost


@pytest.mark.parametrize("released_part", ["command", "image"])
def test_main_job(alice, lab, released_part):
    todays, released = {"PYTHONPATH": accounts.checkout_variables().get("PYTHONPATH", "")}, released_variables()
    if released_part == "command":
        own, other = {"PYTHONPATH": released["PYTHONPATH"]}, todays
    else:
        own, other = {"IBSTACK_IMAGE": released_image(), "APPTAINER_BIND": ""}, released
    alice.variables |= own
    shutil.copytree(accounts.REPOSITORY / "examples", alice.folder / "examples")

    assert alice.submit(*faults.nodes(2, 2))["workers"] == 4
    assert alice.ibstack("exec", "--", "python", "examples/scatter.py").stdout == "Sum of 8 blocks: 28000000\n"
    for command, expected in json.loads((RECORDED / "fields.json").read_text()).items():
        if command in ("verify", "doctor"):
            answer = json.loads(alice.ibstack(command, "--json").stdout)
            assert lost(expected, fields(answer)) == []
    # A client of the other version: its connect(), and its end of tls-ucx.
    other_image = lab.image if released_part == "image" else released_image()
    bare = {} if released_part == "command" else accounts.checkout_variables()
    words = ["apptainer", "-q", "exec", other_image, "python", "examples/scatter.py"]
    assert "28000000" in alice.run(*words, env={"APPTAINER_BIND": ""} | bare).stdout

    assert "6 workers ready" in alice.ibstack("scale", "6", "--wait").stdout
    faults.runtimes(alice, "agent")[0].kill()
    assert "its agent died of signal 9" in faults.wait_for_note(alice, "replacing it (1 of 3)")
    faults.wait_for_workers(alice, 6)
    assert json.loads(alice.ibstack("status", "--json", env=other).stdout)["workers"] == 6

    alice.ibstack("stop")
    faults.assert_nothing_is_left(alice)
    for variables in (own, other):
        status = json.loads(alice.ibstack("status", "--json", env=variables).stdout)
        assert (status["state"], status["reason"]) == ("stopped", "you stopped it")
