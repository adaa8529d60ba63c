import json
import os
import subprocess
import sys

import pytest

from tests.lab.accounts import REPOSITORY


@pytest.fixture
def python(tmp_path):
    """With no Slurm, no Apptainer and no settings of this machine's."""
    variables = {"HOME": str(tmp_path), "PATH": "/nowhere", "PYTHONPATH": str(REPOSITORY)}
    variables["IBSTACK_SITE_CONFIG"] = os.devnull
    return lambda *words: subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )


def modules_after(python, code):
    result = python("-c", f"import sys\n{code}\nprint(*sys.modules)")
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def test_the_host_side_never_imports_dask(python):
    loaded = modules_after(
        python,
        "import importlib, pkgutil, ibstack.cli, ibstack.host\n"
        "for package in (ibstack.cli, ibstack.host):\n"
        "    for module in pkgutil.walk_packages(package.__path__, package.__name__ + '.'):\n"
        "        importlib.import_module(module.name)",
    )
    assert "ibstack.host.cluster" in loaded
    assert not loaded & {"dask", "distributed", "numpy", "ibstack.comm"}


def test_help_imports_nothing_heavy(python):
    loaded = modules_after(python, "from ibstack.cli.main import app\napp(['--help'], standalone_mode=False)")
    assert "ibstack.cli.main" in loaded
    assert not loaded & {"rich", "yaml", "spython", "rattler", "asyncio", "ibstack.host"}


def test_dry_run_needs_no_slurm_and_says_what_it_left_out(python, tmp_path):
    result = python("-m", "ibstack", "submit", "--dry-run", "--json", "--workers=2000", "--workers-per-node=128")
    plan = json.loads(result.stdout)
    assert (plan["workers"], plan["nodes"]) == (2000, 16)
    assert [job["role"] for job in plan["jobs"]] == ["scheduler", "workers"]
    assert {"--array=0-15", "--cpus-per-task=125"} <= set(plan["jobs"][1]["argv"])
    assert "Not checked against the cluster's limits" in result.stderr
    assert "The image was not checked" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("verb", ["status", "logs", "stop", "exec", "dashboard"])
def test_a_verb_with_no_run_says_how_to_get_one(python, verb):
    result = python("-m", "ibstack", verb)
    assert result.returncode == 2
    assert "there is no run" in result.stderr
    assert "ibstack submit" in result.stderr
