import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from ibstack.core.run.directory import FOLDERS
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
        "import importlib, pkgutil, ibstack.cli, ibstack.host, ibstack.deploy.cluster\n"
        "for package in (ibstack.cli, ibstack.host):\n"
        "    for module in pkgutil.walk_packages(package.__path__, package.__name__ + '.'):\n"
        "        module.name.endswith('html_report') or importlib.import_module(module.name)",  # Its plots need NumPy.
    )
    assert "ibstack.host.runs.python_submit" in loaded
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
    assert "A real submission would stop at the image" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("verb", ["status", "logs", "stop", "exec", "dashboard"])
def test_a_verb_with_no_run_says_how_to_get_one(python, verb):
    result = python("-m", "ibstack", verb)
    assert result.returncode == 2
    assert "there is no run" in result.stderr
    assert "ibstack submit" in result.stderr


def test_bash_completes_verbs_flags_choices_profiles_and_runs(python, tmp_path):
    (tmp_path / "ibstack.yaml").write_text("profiles: {gpu: {}, debug: {}}")
    for folder in FOLDERS:
        (tmp_path / ".ibstack/runs/brisk-otter" / folder).mkdir(parents=True)
    (tmp_path / ".ibstack/runs/brisk-otter/run.json").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ibstack").write_text(f'#!/bin/sh\nexec {sys.executable} -m ibstack "$@"\n')
    (tmp_path / "bin/ibstack").chmod(0o755)
    script = """
        ibstack --install-completion >&2 && source ~/.bash_completions/ibstack.sh
        for line; do
            read -ra COMP_WORDS <<<"ibstack $line"
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _ibstack_completion ibstack
            echo "${COMPREPLY[*]}"
        done
    """
    expected = {
        "sub": "submit",
        "submit --workers-": "--workers-per-node",
        "submit --protocol tl": "tls-ucx tls",
        "run --profile g": "gpu",
        "config --set scheduler.m": "scheduler.memory=",
        "stop br": "brisk-otter",
    }
    variables = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin", "PYTHONPATH": str(REPOSITORY)}
    answers = subprocess.check_output(["bash", "-c", script, "bash", *expected], cwd=tmp_path, env=variables, text=True)
    assert dict(zip(expected, answers.splitlines(), strict=True)) == expected


def test_a_missing_script_is_refused_before_slurm_is_needed(python):
    result = python("-m", "ibstack", "run", "absent.py", "--workers", "2")
    assert (result.returncode, "absent.py does not exist" in result.stderr) == (2, True)


def test_connect_names_the_versions_that_differ(python, tmp_path):
    record = {"name": "old", "token": "0", "user": "me", "created": 0, "image": "", "workdir": "", "groups": []}
    record |= {"scheduler_time": 60, "versions": {"python": "3.9.1", "dask": "2024.1.0", "distributed": "2024.1.0"}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    error = python("-c", f"import ibstack; ibstack.Cluster.attach({str(tmp_path)!r}).connect()").stderr
    assert f"dask {metadata.version('dask')} here, 2024.1.0 there" in error
    assert "3.9 there" in error
    assert "ibstack exec" in error
