"""Environments made into images, old exports, and an environment in place over real verbs."""

import json
from pathlib import Path

import pytest

from tests.cluster import conftest as cluster_tier
from tests.cluster import test_own_work as own_work
from tests.lab import accounts, environments, faults
from tests.lab.faults import assert_nothing_is_left
from tests.lab.guest import running_guest
from tests.verbs.test_transfers import TWO_NODES

pytestmark = pytest.mark.heavy
lab, alice, project, outside = cluster_tier.lab, cluster_tier.alice, own_work.project, own_work.outside
OLD_EXPORT = """
name: old
channels: [defaults]
dependencies:
  - _libgcc_mutex=0.1=main
  - libgcc-ng=9.1.0=hdf63c60_0
  - python=3.8.5=h7579374_1
  - six=1.15.0=py38h06a4308_0
  - scipy=1.5.2=py38h0b6359f_0
  - appnope-of-another-platform=0.1=py_0
  - pip:
    - tabulate==0.8.7
    - humanize==0.0.999
prefix: /home/somebody/envs/old
"""


def build(*options, **more):
    return accounts.as_user(accounts.ALICE, "ibstack", "build", *options, **more)


def packages(image):
    return json.loads(accounts.as_user(accounts.ALICE, "ibstack", "images", "inspect", image, "--json").stdout)[
        "manifest"
    ]["packages"]


def test_frozen(project):
    prefix = environments.ocean()
    image = build("--from-env", prefix, "--name", "frozen").stdout.strip()
    inside = packages(image)
    for record in (json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")):
        name = record["name"].removesuffix("-core")
        assert record["version"] == (inside["conda"].get(record["name"]) or inside["pip"][name])
    assert inside["pip"]["oceantools"] == "0.3"
    options = ["--image", image, "--pass-env", "AWS_KEY", "--detach"]
    project.ibstack("run", *options, "src/analysis.py")
    assert_nothing_is_left(project, 120)
    log = (faults.run_directory(project) / "logs/client-0.log").read_text()
    assert project.status()["state"] == "stopped", project.all_logs()
    own_work.assert_ran(log, "/opt/ibstack", 1)
    assert not (faults.run_directory(project) / "variables.json").exists()


def test_an_old_export_builds_when_loosened_and_the_next_build_says_what_it_drops(image):
    export = accounts.home(accounts.ALICE) / "old.yml"
    export.write_text(OLD_EXPORT)
    assert "--loosen" in build("--environment", export, "--name", "old", check=False).stderr
    built = build("--environment", export, "--name", "old", "--loosen", "--force")
    for words in (
        "Loosened python 3.8.5",
        "Loosened scipy=1.5.2=",
        "Loosened humanize==0.0.999 to",
        "Left out appnope-of",
    ):
        assert words in built.stderr
    inside = packages(built.stdout.strip())
    assert (inside["conda"]["six"], inside["pip"]["tabulate"]) == ("1.15.0", "0.8.7")
    plain = build("--name", "old").stderr
    Path(built.stdout.strip()).unlink()  # It has lost its name, and each run of this test would leave another.
    assert (
        "Dropped from the image before: environment old.yml. To keep that, run `ibstack build --name old --from sha256:"
        in plain
    )


@pytest.mark.xdist_group("guest")
@pytest.mark.timeout(3600)
def test_an_environment_in_place_uses_rc_verbs(image):
    prefix = environments.ocean()
    accounts.require("qemu-system-x86_64", "slurmctld")
    with running_guest(image) as guest:
        guest.ibstack_json("submit", "--wait", *TWO_NODES, "--rdma", "require", "--python-env", prefix)
        code = "import distributed; print(set(distributed.Client().run(lambda: __import__('sys').prefix).values()))"
        assert guest.run("ibstack", "exec", "python", "-c", code).stdout == f"{{'{prefix}'}}\n"
        for path in guest.ibstack_json("verify", "--size", "1MiB")["paths"]:
            assert path["rdma_used"] and {"transport": "rc_verbs", "device": "rxe0:1"} in path["transports"]


def test_a_spec_file_builds_and_a_frozen_environment_keeps_its_own_variables(alice, image):
    for name in ("bin/python", "lib/python3.12/site-packages/README"):
        alice.write(f"env/{name}", "")
    alice.write("env/etc/conda/activate.d/mine.sh", 'export TIDES="$CONDA_PREFIX/tides"')
    alice.write("env/conda-meta/state", json.dumps({"env_vars": {"GRID": f"{alice.folder}/env/grid"}}))
    alice.write("spec.txt", "# Base\npython >=3.9\ntabulate >=0.8\n")
    build("--from", image, "--from-env", "./env", "--environment", "spec.txt", "--output", "mine.sif", cwd=alice.folder)
    code = "import os, tabulate; print(os.environ['TIDES'], os.environ['GRID'])"
    shown = alice.ibstack("exec", "--no-run", "--image", "mine.sif", "python", "-c", code).stdout
    assert shown == "/opt/ibstack/tides /opt/ibstack/grid\n"
