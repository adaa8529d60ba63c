"""A run carries its runtime, so it depends neither on the ibstack in its image nor on the one that is installed later."""

import json
import shutil

import pytest

from ibstack import __version__
from tests.lab import accounts, faults
from tests.release.checkout import RELEASES, released_image, released_variables
from tests.release.record import RECORDED
from tests.release.surface import fields, lost

pytestmark = pytest.mark.slow

SUM = "Sum of 8 blocks: 28000000\n"
NEW_FEATURES = """
    import distributed, ibstack, numpy
    client = distributed.Client()
    table = ibstack.broadcast(numpy.arange(10))
    versions = {ibstack.__version__, *client.run(lambda: __import__("ibstack").__version__).values()}
    print(client.submit(numpy.sum, table).result(), *versions)
"""
OWN_MODULE_AND_BROADCAST = """
    import ibstack, numpy, sibling
    client = ibstack.connect()
    print(client.submit(sibling.total, ibstack.broadcast(numpy.arange(10))).result())
    ibstack.Cluster.attach().adapt(2, 2)
"""


def scale_kill_and_stop(alice):
    assert "6 workers ready" in alice.ibstack("scale", "6", "--wait").stdout
    faults.runtimes(alice, "agent")[0].kill()
    assert "its agent died of signal 9" in faults.wait_for_note(alice, "replacing it (1 of 3)")
    faults.wait_for_workers(alice, 6)
    alice.ibstack("stop")
    faults.assert_nothing_is_left(alice)
    assert (alice.status()["state"], alice.status()["reason"]) == ("stopped", "you stopped it")


@pytest.mark.parametrize("commit", RELEASES)
def test_the_main_job_runs_on_an_image_of_each_release_with_todays_features(alice, commit):
    image = released_image(commit)
    shutil.copytree(accounts.REPOSITORY / "examples", alice.folder / "examples")
    alice.variables["IBSTACK_IMAGE"] = image
    assert alice.submit(*faults.nodes(2, 2))["version"] == __version__

    assert alice.ibstack("exec", "--", "python", "examples/scatter.py").stdout == SUM
    assert (
        alice.run("apptainer", "-q", "exec", image, "python", "examples/scatter.py", env={"PYTHONPATH": ""}).stdout
        == SUM
    )
    script = alice.write("features.py", NEW_FEATURES)
    assert alice.ibstack("exec", "--", "python", script).stdout.split() == ["45", __version__]
    for command in ("verify", "doctor"):
        expected = json.loads((RECORDED / commit / "fields.json").read_text())[command]
        assert lost(expected, fields(json.loads(alice.ibstack(command, "--json").stdout))) == []
    scale_kill_and_stop(alice)


def test_the_client_inside_a_released_image_keeps_what_it_could_do(alice):
    alice.write("code/sibling.py", "def total(values): return values.sum()")
    script = alice.write("code/main.py", OWN_MODULE_AND_BROADCAST)
    alice.submit("--workers", "2")
    assert alice.run("apptainer", "-q", "exec", released_image("57a1cb2"), "python", script).stdout == "45\n"


@pytest.mark.parametrize(
    ("commit", "options"), [("b9b57df", []), ("57a1cb2", []), ("57a1cb2", ["--set", "scheduler.where=here"])]
)
def test_a_run_that_a_release_has_submitted_goes_on_after_an_upgrade(alice, commit, options):
    shutil.copytree(accounts.REPOSITORY / "examples", alice.folder / "examples")
    alice.submit(*faults.nodes(2, 2), "--image", released_image(commit), *options, env=released_variables(commit))
    assert alice.status()["workers"] == 4
    assert alice.ibstack("exec", "--", "python", "examples/scatter.py").stdout == SUM
    scale_kill_and_stop(alice)


def test_a_released_command_refuses_an_image_that_holds_only_the_stub(alice, lab):
    result = alice.ibstack("submit", env=released_variables("57a1cb2"), check=False)
    assert (result.returncode, "reads run formats []" in result.stderr, lab.jobs()) == (2, True, [])


def test_a_change_is_live_in_the_next_run_and_leaves_the_present_one_alone(alice, lab):
    source = alice.folder / "source"
    for name in ("ibstack", "slurm", "containers"):
        shutil.copytree(accounts.REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    alice.variables["PYTHONPATH"] = source
    versions = """
        def version(): return __import__("ibstack").__version__
        answer(sorted({ibstack.__version__, client.run_on_scheduler(version), *client.run(version).values()}))
    """

    alice.submit("--workers", "1", "--name", "before")
    (source / "ibstack/_version.py").write_text('__version__ = "99.0"\n')
    alice.ibstack("scale", "2", "--wait")
    assert alice.client(versions) == [__version__]
    assert (
        alice.ibstack("exec", "--", "python", "-c", "import ibstack; print(ibstack.__version__)").stdout.strip()
        == __version__
    )
    alice.ibstack("stop")

    assert alice.submit("--workers", "1", "--name", "after")["version"] == "99.0"
    assert alice.client(versions) == ["99.0"]
    assert json.loads(alice.ibstack("report", "before", "--json").stdout)["version"] == __version__
    if not accounts.READY_IMAGE:
        built = accounts.as_user(accounts.ALICE, "ibstack", "build", env={"PYTHONPATH": str(source)})
        assert (built.stdout.strip(), "Up to date" in built.stderr) == (str(lab.image), True)
