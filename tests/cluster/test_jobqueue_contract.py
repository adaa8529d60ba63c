"""SLURMCluster and SLURMRunner on a real Slurm with no image, held against dask-jobqueue itself."""

import json
import re
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import dask_jobqueue
import pytest

from tests.jobqueue.arguments import random_arguments
from tests.jobqueue.upstream import FILES, LEFT_OUT
from tests.lab import environments
from tests.lab.accounts import CAROL, REPOSITORY
from tests.lab.cluster import eventually

UPSTREAM = Path(dask_jobqueue.__file__).with_name("tests")
CHECKOUT = {"PYTHONPATH": REPOSITORY}
PRELUDE = """
        import json, os, re, subprocess, sys, time, warnings
        from distributed import Client
        from ibstack import SLURMCluster

        def slurm(*words):
            return subprocess.check_output(words, text=True)

        def until(probe):
            deadline = time.time() + 90
            while not (value := probe()):
                assert time.time() < deadline
                time.sleep(0.2)
            return value
"""


def with_no_settings(session):
    del session.variables["IBSTACK_SITE_CONFIG"]
    return session


@pytest.fixture
def alice(alice):
    return with_no_settings(alice)


@pytest.fixture
def carol(lab):
    yield with_no_settings(lab.session(CAROL))
    lab.clear()


def test_an_account_with_only_a_venv_calls_a_modules_program(carol):
    """With a site's job class and firewall too. `module` is a stand-in that changes the paths as Lmod does."""
    carol.write("apps/cdo/bin/cdo", '#!/bin/sh\necho "cdo $1"', 0o755)
    carol.write("apps/cdo/lib/cdo_tools.py", "VERSION = 2")
    carol.write("modules.sh", "module() { export PATH=$APPS/$2/bin:$PATH PYTHONPATH=$APPS/$2/lib:$PYTHONPATH; }")
    carol.write("sub/in.txt", "from sub")
    code = """
        import dask_jobqueue.slurm
        warnings.simplefilter("error", UserWarning)

        class SiteJob(dask_jobqueue.slurm.SLURMJob):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                self.job_header += "\\n#SBATCH --comment=site"
                self._job_script_prologue = [f"APPS={os.getcwd()}/apps", "source ../modules.sh", *self._job_script_prologue]

        class SiteCluster(SLURMCluster):
            job_cls = SiteJob

        def task():
            import cdo_tools
            print("hello from a task", flush=True)
            return [slurm("cdo", "info"), cdo_tools.VERSION, open("in.txt").read(), sys.prefix, os.environ.get("YEAR")]

        cluster = SiteCluster(
            cores=2, memory="256 MB", job_script_prologue=["module load cdo", "wait"],
            job_extra_directives=["--output=../job-%j.out", "-D sub", "--export=NONE"],
            worker_extra_args=["--worker-port 50000:50100"],
            scheduler_options={"port": 8786, "contact_address": "tcp://login:8786"},
        )
        cluster.scale(jobs=2)
        facts = {"plan": len(cluster.plan), "jobs": len(cluster.worker_spec)}
        client = Client(cluster)
        client.wait_for_workers(4, timeout=120)
        facts["task"] = client.submit(task).result(60)
        scheduler = cluster.scheduler
        facts["scheduler"] = [scheduler.ip, scheduler.port, cluster.plan == {w.name for w in scheduler.workers.values()}]
        facts["ports"] = {int(address.rpartition(":")[2]) // 100 for address in scheduler.workers} == {500}
        facts["limits"] = [worker.memory_limit for worker in scheduler.workers.values()]
        facts["dialled"] = list(set(client.run(lambda dask_worker: dask_worker.scheduler.address).values()))
        # The connections between this host and the nodes, but for those to the workers' ports.
        lines = slurm("ss", "-Htn", "state", "established").splitlines()
        ends = [line.split()[2:4] for line in lines]
        node = re.compile(r"198\\.1[89]\\.0\\.\\d:(?!50[01]\\d\\d)")
        facts["open ports"] = list({here.rpartition(":")[2] for here, there in ends if node.match(there)})
        (first, job), (_, other) = cluster.workers.items()
        facts["job"] = [type(job).__name__, slurm("squeue", "-ho", "%k %T", "-j", job.job_id).strip()]
        cluster.scale_down([first])
        until(lambda: slurm("squeue", "-rho", "%i").split() == [other.job_id])
        facts["left"] = [job.job_id for job in cluster.workers.values()] == [other.job_id]

        stranger = "import sys; from distributed import Client; Client(sys.argv[1])"
        said = subprocess.run([sys.executable, "-c", stranger, cluster.scheduler_address], capture_output=True, text=True,
                              env={"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
        facts["stranger"] = "ibstack.connect" in said.stderr.splitlines()[-1]
        client.close(), cluster.close()
        print(json.dumps(facts))
    """
    prefix = environments.with_ibstack()
    facts = carol.program(prefix / "bin/python", PRELUDE + code, env={"PATH": "/usr/bin:/bin", "YEAR": "2025"})
    assert facts == {
        "plan": 4,
        "jobs": 2,
        "task": ["cdo info\n", 2, "from sub", str(prefix), None],
        "scheduler": ["198.18.0.254", 8786, True],
        "ports": True,
        "limits": [128_000_000] * 4,
        "dialled": ["tls-ucx://login:8786"],
        "open ports": ["8786"],
        "job": ["SiteJob", "site RUNNING"],
        "left": True,
        "stranger": True,
    }
    outputs = [file.read_text() for file in carol.folder.glob("job-[0-9]*.out")]
    assert sorted("hello from a task" in text for text in outputs) == [False, True]
    assert "hello from a task" in carol.all_logs()


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(1), id="one"),
        *(pytest.param(range(n, n + 8), id=f"from-{n}", marks=pytest.mark.slow) for n in (1, 9, 17)),
    ],
)
def test_slurm_grants_both_classes_the_same(alice, seeds):
    code = """
        import dask_jobqueue
        warnings.simplefilter("ignore")
        FIELDS = "Partition Account Nice TimeLimit TimeMin NumNodes NumCPUs NumTasks CPUs/Task MinCPUsNode OverSubscribe Comment"

        def granted(cls, arguments):
            with cls(**arguments, job_script_prologue=["sleep 600"]) as cluster:
                cluster.scale(jobs=1)
                job_id = until(lambda: [job.job_id for job in cluster.workers.values()])[0]
                until(lambda: "RUNNING" in slurm("squeue", "-ho", "%T", "-j", job_id))
                text = slurm("scontrol", "show", "job", "--details", job_id)
            until(lambda: not slurm("squeue", "-h"))
            return {name: re.findall(rf"\\b{name}=(\\S+)", text) for name in [*FIELDS.split(), "Mem"]}

        cases = json.load(open("cases.json"))
        print(json.dumps([[granted(cls, case) for cls in (dask_jobqueue.SLURMCluster, SLURMCluster)] for case in cases]))
    """
    cases = [random_arguments(seed) for seed in seeds]
    alice.write("cases.json", json.dumps(cases))
    grants = alice.program(sys.executable, PRELUDE + code, env=CHECKOUT, timeout=800)
    for arguments, (theirs, ours) in zip(cases, grants, strict=True):
        assert theirs["Mem"]
        if theirs["TimeMin"] != ["N/A"]:  # Slurm may then grant any limit from there up, and not the same each time.
            del theirs["TimeLimit"], ours["TimeLimit"]
        assert ours == theirs, arguments


@pytest.mark.slow
def test_dask_jobqueues_own_tests_pass(alice):
    options = ["-p", "tests.jobqueue.upstream", "-p", "no:cacheprovider", "-c", "/dev/null", "--junitxml=results.xml"]
    files, variables = [UPSTREAM / name for name in FILES], CHECKOUT | {"JOBQUEUE_TESTS_CLASS": "ibstack"}
    alice.run(sys.executable, "-m", "pytest", *options, *files, env=variables, timeout=800)
    cases = list(ElementTree.parse(alice.folder / "results.xml").iter("testcase"))
    assert {case.get("name") for case in cases if case.find("skipped") is not None} == set(LEFT_OUT)
    assert len(cases) == 35


def srun(session, tasks, code, *options, **more):
    script = session.write("runner.py", code)
    return session.run("srun", "--mpi=none", "-n", tasks, *options, sys.executable, script, env=CHECKOUT, **more)


@pytest.mark.slow
def test_the_runner_runs_dask_jobqueues_own_script(alice, lab):
    script = (UPSTREAM / "slurm_runner/basic.py").read_text()
    script = script.replace("from dask_jobqueue.slurm import", "from ibstack import").replace("/shared_space", ".")
    script += (
        "        print(sorted(client.nthreads().values()), runner.scheduler_file.exists(), runner.scheduler_address)\n"
    )
    result = srun(alice, 4, script, "--nodes=2", "--cpus-per-task=2")
    assert re.fullmatch(r"Test passed\n\[2, 2\] True tls-ucx://\S+\n", result.stdout)
    assert not list(alice.folder.glob("*.json"))
    assert alice.status()["state"] == "stopped"
    lab.wait_until_empty()


@pytest.mark.slow
def test_a_runner_with_no_client_serves_until_it_is_shut_down(alice):
    script = alice.write("runner.py", "import ibstack\nibstack.SLURMRunner(client=False)\nprint('past')")
    with alice.start("srun", "--mpi=none", "-n", 3, sys.executable, script, env=CHECKOUT) as tasks:
        eventually(lambda: list(alice.folder.glob("scheduler-*.json")) or tasks.poll() is not None, 120)
        code = "import ibstack\nclient = ibstack.connect()\nprint(len(client.nthreads()))\nclient.shutdown()"
        assert alice.run(sys.executable, "-c", code, env=CHECKOUT).stdout == "2\n"
        assert (tasks.communicate(timeout=60)[0], tasks.returncode) == ("", 0)


@pytest.mark.slow
def test_a_runner_that_cannot_start_ends_all_of_its_tasks(alice):
    code = "import ibstack\nibstack.SLURMRunner(worker_options={'nthreads': 64})"
    result = srun(alice, 3, textwrap.dedent(code), check=False, timeout=90)
    assert result.returncode != 0
    assert result.stderr.count("has room for 0 workers") == 1


@pytest.mark.slow
def test_workers_run_in_the_image_that_python_names(alice, lab):
    code = """
        import dask
        with dask.config.set({"jobqueue.slurm.python": f"apptainer exec --nv --env TIDE=high {os.environ['SIF']} python"}):
            cluster = SLURMCluster(1, cores=1, memory="1GB", worker_extra_args=["--memory-limit", "0"])
        with cluster, Client(cluster) as client:
            facts = client.submit(eval, "__import__('sys').prefix, __import__('os').environ['TIDE']").result(120)
            print(json.dumps([*facts, [worker.memory_limit for worker in cluster.scheduler.workers.values()]]))
    """
    prefix = alice.run(*lab.python, "-c", "import sys; print(sys.prefix)").stdout.strip()
    assert alice.program(sys.executable, PRELUDE + code, env=CHECKOUT | {"SIF": lab.image}) == [prefix, "high", [0]]


@pytest.mark.slow
def test_four_workers_of_128_mb_compute(alice):
    """On a Python that has all of the libraries which a node would import for its workers."""
    code = """
        with SLURMCluster(4, cores=4, memory="512 MB") as cluster, Client(cluster) as client:
            client.wait_for_workers(4, timeout=120)
            total = client.submit(sum, client.map(lambda n: time.sleep(0.1) or n, range(40))).result(30)
            print(json.dumps([total, list(client.run(lambda dask_worker: dask_worker.status.name).values())]))
    """
    assert alice.program(sys.executable, PRELUDE + code, env=CHECKOUT) == [780, ["running"] * 4]
