"""A user's project runs unchanged: its environment, its modules, its variables and its data."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.lab import accounts, environments, faults
from tests.lab.faults import assert_nothing_is_left

pytestmark = pytest.mark.slow

TOKEN = "s3cret $(id) 'x'\n\\y"
ANALYSIS = """
    import json, os, sys
    import distributed, helper, oceantools, tabulate

    if __name__ == "__main__":
        with distributed.Client() as client:
            total = client.submit(oceantools.double, client.submit(helper.read, "data/depth.txt")).result()
            facts = [helper.facts(), client.run_on_scheduler(helper.facts), *client.run(helper.facts).values()]
        print(json.dumps([total, os.environ["YEAR"], os.getenv("SLURM_ARRAY_TASK_ID"), facts]))
"""
HELPER = """
    import os, sys, distributed, numpy, tabulate
    def read(path): return int(open(path).read())
    def facts():
        versions = [sys.version[:4], distributed.__version__, numpy.__version__[:4], tabulate.__version__]
        return [*versions, sys.prefix, os.getenv("AWS_KEY"), os.getenv("TIDES"), os.access(sys.prefix, os.W_OK)]
"""
VERSIONS = ["3.11", "2025.5.1", "1.26", "0.8.10"]


@pytest.fixture
def outside():
    """A folder that no container sees by itself."""
    folder = Path(tempfile.mkdtemp(prefix="ibstack-data-", dir="/srv"))
    folder.chmod(0o755)
    (folder / "depth.txt").write_text("21")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def project(alice, outside):
    alice.write("src/analysis.py", ANALYSIS)
    alice.write("src/helper.py", HELPER)
    alice.write("random.py", "raise SystemExit('the stray random.py was imported')")
    (alice.folder / "data").symlink_to(outside)
    alice.variables |= {"YEAR": "2025", "AWS_KEY": TOKEN, "CONDA_PREFIX": environments.ocean()}
    return alice


def assert_ran(output, prefix, workers, *, task=None):
    facts = [*VERSIONS, str(prefix), TOKEN, f"{prefix}/share", False]
    assert json.loads(output.splitlines()[-1]) == [42, "2025", task, [facts] * (workers + 2)]


def test_in_place(project):
    options = ["--python-env", "active", "--workers", "2", "--pass-env", "AWS_*"]
    result = project.ibstack("run", *options, "src/analysis.py")
    assert_ran(result.stdout, environments.ocean(), 2)
    assert "Passing AWS_KEY." in result.stderr and "s3cret" not in result.stderr
    assert_nothing_is_left(project)
    kept = [file for file in faults.run_directory(project).rglob("*") if file.is_file()]
    assert [file.name for file in kept if b"s3cret" in file.read_bytes()] == ["client-0.log"]  # The script printed it.


def test_inside_a_batch_script_twice(project):
    job = """#!/bin/bash
        ibstack run --here --python-env active --pass-env AWS_KEY src/analysis.py >first || exit
        ibstack submit --here --workers 1 --wait && ibstack scale 6 --wait && ibstack status --json >second
        ibstack scale 9 2>refusal
        squeue --noheader --format=%j >queue
        ibstack stop && squeue --noheader --steps --format=%j >steps
    """
    shape = [
        "--nodes=2",
        "--ntasks-per-node=4",
        "--mem=8G",
        "--time=10",
        "--array=7",
        "--job-name=mine",
        "--output=job.log",
    ]
    finished = project.run("sbatch", "--wait", *shape, project.write("job.sh", job), check=False, timeout=400)
    first, second, refusal, queue, steps, log = (
        (project.folder / name).read_text() if (project.folder / name).exists() else ""
        for name in ("first", "second", "refusal", "queue", "steps", "job.log")
    )
    assert finished.returncode == 0, log + project.all_logs()
    assert_ran(first, environments.ocean(), 6, task="7")
    assert sorted(node["workers"] for node in json.loads(second)["nodes"]) == [2, 4]
    assert "has no node with" in refusal
    assert (queue, steps) == ("mine\n", "batch\n")
    assert [run["reason_code"] for run in project.status("--all")] == ["clients-finished", "stop"]
    assert_nothing_is_left(project)


def test_a_uv_environment_with_only_dask_and_the_scheduler_on_the_login_node(alice, outside):
    prefix = environments.by_uv()
    alice.write("sub/helper.py", "def version(): return 1", 0o666)
    status = alice.submit("--python-env", prefix, "--workers", "2", "--set", "scheduler.where=here", "--env", "WHO=env")
    assert status["address"].startswith("tls-ucx://198.19.0.254:")
    assert [job.split(".")[1] for job in alice.lab.jobs("%j")] == ["workers"]
    script = """
        import os, sys, distributed, helper
        client = distributed.Client()
        first, second = client.nthreads()
        large = client.submit(bytes, 2**22, workers=[first])
        assert client.submit(len, large, workers=[second]).result() == 2**22
        routes = lambda dask_worker: [c.route().lanes for comms in dask_worker.rpc.available.values() for c in comms]
        print("cma" in str(client.run(routes)), sys.version[:4], os.getenv("WHO"), os.getenv("DASK_X"), end=" ")
        print(client.submit(helper.version).result(), end=" ")
        open(helper.__file__, "w").write("def version(): return 22")
        client.restart()
        print(client.submit(helper.version, pure=False).result())
        open(sys.argv[1])
    """
    words = ["python", alice.write("sub/main.py", script), outside / "depth.txt"]
    result = alice.ibstack("exec", "--", *words, env={"WHO": "shell", "DASK_X": "1"}, check=False)
    assert result.stdout == "True 3.13 env 1 1 22\n", result.stderr
    assert result.stderr.endswith(f"exists, but not in the container. Add --bind {outside}.\n")
    assert alice.ibstack("exec", "--bind", outside, "cat", outside / "depth.txt").stdout == "21"
    alice.ibstack("stop")
    assert_nothing_is_left(alice)


def test_environments_that_cannot_run_are_refused_with_the_command_that_mends_them(alice):
    alice.run("/usr/bin/python3", "-m", "venv", "--without-pip", "system")
    for prefix, words in (
        (environments.bare(), f"install -p {environments.bare()} -c conda-forge 'distributed>=2025.5'"),
        ("system", f"{alice.folder}/system/bin/python -m pip install 'distributed>=2025.5'"),
    ):
        refused = alice.ibstack("submit", "--python-env", prefix, check=False)
        assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
    assert alice.ibstack("submit", "--here", check=False).returncode == 2
    assert alice.lab.jobs() == []
    code = "import os, sys; print(sys.version[:4], os.getenv('A'), os.getenv('IBSTACK_RUN')); sys.exit(3)"
    alone = alice.ibstack(
        "exec", "--no-run", "--python-env", environments.bare(), "python", "-c", code, env={"A": "b"}, check=False
    )
    assert (alone.returncode, alone.stdout) == (3, "3.13 b None\n"), alone.stderr


def test_a_script_that_misses_its_run_is_told_so_and_network_file_systems_are_there(alice, lab, outside):
    """FUSE under a network file system's name stands in for one: this kernel has no server."""
    alice.write("tree/x.txt", "far")
    tools, point = accounts.TOOLS / "apptainer/bin", outside / "shared disk"
    point.mkdir()
    subprocess.run([tools / "mksquashfs", alice.folder / "tree", alice.folder / "tree.sqfs", "-quiet"], check=True)
    # Each lab node has mounts of its own.
    hosts = [[], ["nsenter", "--mount", "--target", (lab.folder / "n1.pid").read_text().strip()]]
    mount = [tools / "squashfuse_ll", "-o", "allow_other,subtype=glusterfs", alice.folder / "tree.sqfs", point]
    for host in hosts:
        lab.root.run(*host, *mount)
    try:
        alice.submit("--set", "slurm.options=-wn1")
        compute = "import dask; dask.delayed(abs)(-1).compute()"
        read = f"f = lambda: open('{point}/x.txt').read()"
        for code, words in (
            (
                "import distributed; distributed.LocalCluster(n_workers=1, protocol='tls').close()",
                "asks for a local cluster",
            ),
            (compute, "ibstack: Dask is computing on login, not on run"),
            (
                "import distributed; distributed.Client(n_workers=1, processes=False).close()",
                "asks for a local cluster",
            ),
            (
                f"import distributed; c = distributed.Client(); {compute}; {read}; assert c.submit(f).result() == f()",
                "",
            ),
        ):
            errors = alice.ibstack("exec", "python", "-c", code, check=False).stderr
            assert words in errors and errors.count("ibstack:") == bool(words), errors
            assert words or not errors
        alice.ibstack("stop")
    finally:
        for host in hosts:
            lab.root.run(*host, "umount", "--lazy", point)
