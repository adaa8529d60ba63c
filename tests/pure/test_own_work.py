"""Finding and reading environments, choosing variables and folders, and planning in an allocation."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ibstack.core.errors import InputError
from ibstack.core.planning.allocation import grow_in_allocation, plan_in_allocation
from ibstack.core.settings.sections import BuildSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import NODE_OVERHEAD
from ibstack.core.slurm.site import AllocatedNode, Allocation
from ibstack.core.units import GIB
from ibstack.host.environments.location import activated_environment, find_environment
from ibstack.host.environments.trial import check_files
from ibstack.host.images.additions import Additions
from tests.lab.accounts import REPOSITORY
from tests.pure.login_node import LoginNode


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("CONDA", "MAMBA", "VIRTUAL_ENV"))]:
        monkeypatch.delenv(name)
    return LoginNode(tmp_path, monkeypatch, capsys)


def conda(node, folder, release="3.12", **packages):
    for name in ("bin/python", f"lib/python{release}/site-packages/x", "conda-meta/history"):
        node.write(f"{folder}/{name}", "")
    for name, (version, channel) in packages.items():
        record = {
            "name": name,
            "version": version,
            "build": "h1_0",
            "channel": f"{channel}/linux-64",
            "subdir": "linux-64",
        }
        node.write(f"{folder}/conda-meta/{name}.json", json.dumps(record))
    return node.folder / folder


def staged(node, **settings):
    additions = Additions.stage(BuildSettings(**settings), node.folder / "additions")
    return {file.stem: file.read_text().splitlines() for file in additions.folder.glob("*.txt")}, additions


def test_an_environment_is_found_by_name_project_interpreter_or_activation(node, monkeypatch):
    ocean, pixi = conda(node, "home/miniforge3/envs/ocean"), conda(node, "project/.pixi/envs/default")
    monkeypatch.setenv("CONDA_PREFIX", str(ocean))
    found = [find_environment(name).prefix for name in ("ocean", "project", f"{ocean}/bin/python3", "active")]
    assert found == [ocean, pixi, ocean, ocean]
    monkeypatch.setenv("VIRTUAL_ENV", str(pixi))
    assert find_environment("active").install_command("distributed") == "pixi add distributed"
    with pytest.raises(InputError, match="did you mean ocean"):
        find_environment("ocaen")


def test_an_old_python_is_refused(node):
    with pytest.raises(InputError, match=r"has Python 3\.9(.|\n)*'python>=3\.11'"):
        check_files(find_environment(str(conda(node, "old", "3.9"))))


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("module load x\nmamba activate ocean", "ocean"),
        ("source ~/.bashrc && conda activate /p/envs/a  # mine", "/p/envs/a"),
        ('source "$HOME/venv/bin/activate"', "$HOME/venv"),
        ("source /opt/conda/bin/activate ocean", "ocean"),
        ("conda activate", "base"),
        ("# conda activate ocean\nconda deactivate", None),
    ],
)
def test_activation_in_a_prologue_is_recognised(script, name):
    assert activated_environment(script) == name


def test_a_prologues_environment_is_converted_or_remarked_on(node):
    node.write("jobqueue.yaml", "jobqueue: {slurm: {job-script-prologue: [module load x, mamba activate ocean]}}")
    node.ibstack("init", "--from-jobqueue", "jobqueue.yaml")
    assert [node.json("config")[key] for key in ("python_env", "prologue")] == ["ocean", "module load x"]
    node.write("ibstack.yaml", "prologue: conda activate ocean")
    assert "Set `python_env: ocean`" in node.ibstack("submit", "--dry-run").err


def test_an_environment_in_the_place_of_an_image_or_a_file_leads_to_the_command_that_uses_it(node):
    prefix = conda(node, "ocean")
    assert f"--python-env {prefix}" in node.refusal("images", "inspect", prefix)
    assert f"--from-env {prefix}" in node.refusal("build", "--environment", prefix)


def test_freezing_takes_each_version_and_leaves_the_stack_to_the_image(node):
    packages = {"python": ("3.11.9", "conda-forge"), "gdal": ("3.8", "pkgs/main"), "ucx": ("1.14", "conda-forge")}
    prefix = conda(node, "env", "3.11", **packages, libgcc=("13.1", "conda-forge"), samtools=("1.2", "bioconda"))
    source = node.write("mine/pyproject.toml", "").parent
    origins = {
        "mine": {"url": source.as_uri(), "dir_info": {"editable": True}},
        "forked": {"url": "ssh://example.invalid/f", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
        "six": {"url": "file:///croot/six_1/work", "dir_info": {}},
    }
    for name, origin in origins.items():
        node.write(f"env/lib/python3.11/site-packages/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        node.write(f"env/lib/python3.11/site-packages/{name}-1.dist-info/direct_url.json", json.dumps(origin))
    files, additions = staged(node, from_env=str(prefix))
    assert files["conda"] == ["gdal==3.8", "libgcc>=13.1", "python==3.11.9=h1_0", "samtools==1.2=h1_0"]
    assert (files["channels"], additions.python) == (["bioconda"], "3.11")
    assert files["exact"] == ["forked @ git+ssh://example.invalid/f@abc", "six==1"]
    assert files["sources"][0].startswith("1 /opt/ibstack-build/")


def test_freezing_keeps_the_users_own_activation_and_points_it_into_the_image(node):
    prefix = conda(node, "env")
    record = {"name": "gdal", "version": "3", "build": "h1", "files": ["etc/conda/activate.d/gdal.sh"]}
    node.write("env/conda-meta/gdal.json", json.dumps(record))
    node.write("env/etc/conda/activate.d/gdal.sh", "export GDAL=1")
    node.write("env/etc/conda/activate.d/mine.sh", f"export TIDES={prefix}/share OTHER={prefix}2")
    node.write("env/conda-meta/state", json.dumps({"env_vars": {"GRID": f"{prefix}/grid"}}))
    folder = staged(node, from_env=str(prefix))[1].folder / "activation/etc/conda"
    assert {file.name: file.read_text() for file in folder.glob("*/*")} == {
        "mine.sh": f"export TIDES=/opt/ibstack/share OTHER={prefix}2",
        "zz-config-vars.json": '{"GRID": "/opt/ibstack/grid"}',
    }


def test_a_spec_file_is_read_as_conda_reads_it(node):
    lines = ["xarray >=0.10", "python >=3.9", "esmf=*=nompi_*", "netcdf4 1.7.* nompi*", "bioconda::samtools", "scipy"]
    spec = node.write("spec.txt", "\n".join(["# Base", *lines, "dask >=2025.5", "pip"]))
    assert staged(node, environment=str(spec))[0] == {"conda": lines, "pip": ["dask>=2025.5"]}


@pytest.mark.parametrize(
    "address", ["file:more.txt", "file:./more.txt", "file:{}/more.txt", "file://localhost{}/more.txt"]
)
def test_a_file_address_under_pip_is_followed(node, address):
    node.write("sub/more.txt", "tabulate==0.9\n")
    line = f"-r {address.format(node.folder / 'sub')}"
    file = node.write("sub/environment.yml", f"dependencies:\n  - pip:\n    - {line}\n")
    assert staged(node, environment=str(file))[0] == {"pip": ["tabulate==0.9"]}


def test_a_freeze_from_conda_is_built_by_name_with_a_note(node):
    files, additions = staged(node, requirements=(str(node.write("r.txt", "six @ file:///croot/six_1/work\n")),))
    assert (files["pip"], "six is taken by name" in additions.warnings[0]) == (["six"], True)


def test_condas_listings_are_environment_files_and_no_requirements(node):
    listing = str(node.write("list.txt", "# platform: linux-64\nnumpy=1.26.4=py_0\nxarray=2024.1=pypi_0\n"))
    assert "numpy=1.26.4=py_0 is a line of conda's" in node.refusal("build", "--requirements", listing)
    assert staged(node, environment=listing)[0] == {"conda": ["numpy=1.26.4=py_0"], "pip": ["xarray==2024.1"]}


def test_a_python_that_is_too_old_needs_loosening(node):
    export = str(node.write("old.yml", "dependencies: [python=3.8.5=h7579374_1, dask=2021.4.0=py_0, six=1.15.0]"))
    assert "--loosen" in node.refusal("build", "--environment", export)
    files, additions = staged(node, environment=export, loosen=True)
    assert (files["conda"], additions.python, len(additions.warnings)) == (["six=1.15.0"], None, 2)


def test_a_script_that_still_makes_a_slurmcluster_is_told_what_to_change(tmp_path):
    variables = {"PYTHONPATH": f"{REPOSITORY}/ibstack/runtime/client/hook:{REPOSITORY}", "IBSTACK_RUN": "/runs/x"}
    (tmp_path / "random.py").write_text("raise SystemExit('the stray random.py was imported')")
    (tmp_path / "a.py").write_text("import dask_jobqueue; dask_jobqueue.SLURMCluster(cores=1, memory='1GB')")
    result = subprocess.run([sys.executable, tmp_path / "a.py"], env=variables, capture_output=True, text=True)
    assert "write `Client()` for `Client(cluster)`" in result.stderr


@given(
    st.lists(st.tuples(st.integers(1, 64), st.integers(2, 64)), min_size=1, max_size=6),
    st.integers(0, 40),
    st.integers(1, 3),
)
def test_a_plan_in_an_allocation_fits_each_node(shapes, workers, threads):
    nodes = tuple(AllocatedNode(f"n{i}", cpus, memory * GIB) for i, (cpus, memory) in enumerate(shapes))
    try:
        plan = plan_in_allocation(Spec(here=True, workers=workers, threads=threads), Allocation("1", nodes, 600))
    except InputError:
        assume(False)
    room, group = list(plan.room.values()), plan.groups[0]
    assert plan.workers == (workers or sum(room) // threads)
    roomiest_first = sorted(range(len(room)), key=lambda index: -room[index])
    for array, index in zip(
        plan.arrays, roomiest_first[: len(plan.arrays)], strict=True
    ):  # as slurm/unqueued.sh places them
        room[index] -= array.workers * threads
    for node, before, after in zip(nodes, plan.room.values(), room, strict=True):
        assert 0 <= after <= before <= node.cpus
        assert (before - after) // threads * group.memory_per_worker + NODE_OVERHEAD <= node.memory


def test_growth_in_an_allocation_is_spread_over_what_is_free():
    nodes = tuple(AllocatedNode(host, 2, 6 * GIB) for host in "ab")
    plan = plan_in_allocation(Spec(here=True), Allocation("1", nodes, 600))
    grown = [grow_in_allocation(plan.room, [("b", 1)], plan.groups[0], more, 1) for more in (2, 3)]
    assert [[array.workers for array in arrays] for arrays in grown] == [[1, 1], []]
