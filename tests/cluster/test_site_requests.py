"""Requests that sites force on their users, on real Slurm."""

import shutil

import pytest

from tests.lab.accounts import REPOSITORY

pytestmark = pytest.mark.slow

PICKY_SBATCH = """\
    #!/bin/bash
    for word; do
        case $word in --mem=* | --propagate=*) echo "sbatch: error: ${word%=*} is not allowed here" >&2; exit 1 ;; esac
    done
    exec sbatch "$@"
"""


def test_a_site_that_rejects_options_is_served_with_several_nodes_a_job(alice, lab):
    picky = alice.write("picky/sbatch", PICKY_SBATCH, 0o755)
    alice.write("ibstack.yaml", f"slurm: {{submit_command: {picky}, omit: --propagate}}")
    assert "--mem is not allowed here" in alice.ibstack("submit", "--dry-run").stderr
    refused = alice.ibstack("submit", check=False)
    assert (refused.returncode, "--mem is not allowed here" in refused.stderr) == (2, True)

    words = ["--workers=5", "--workers-per-node=2", "--nodes-per-job=2", "--memory-per-worker=1GiB", "--exclusive"]
    words += ["--set", "slurm.memory_request=cpu"]
    assert "would refuse" not in alice.ibstack("submit", "--dry-run", *words).stderr
    status = alice.submit(*words)
    assert sorted(node["workers"] for node in status["nodes"]) == [1, 2, 2]
    assert len({node["host"] for node in status["nodes"]}) == 3
    assert sorted(row.split()[1:] for row in lab.jobs("%j %D %m") if "workers" in row) == [
        ["1", "1.50G"],
        ["2", "1280M"],
    ]

    shutil.copytree(REPOSITORY / "examples", alice.folder / "examples")
    shuffled = alice.ibstack("exec", "--", "python", "examples/shuffle.py", "--rows", "200000")
    assert shuffled.stdout == f"1000 keys, total {sum(range(200_000))}\n"
    alice.ibstack("stop")
    assert lab.jobs() == []
