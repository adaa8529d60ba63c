"""Programs written for dask-jobqueue, with only the import changed."""

import json

import pytest

from tests.lab import environments
from tests.lab.accounts import REPOSITORY

PRELUDE = """
        import json, os, subprocess, sys, time, warnings
        from distributed import Client
        from ibstack import SLURMCluster

        def queue(columns):
            return subprocess.check_output(["squeue", "-h", "-r", "--me", "-o", columns], text=True).splitlines()

        def until(probe):
            deadline = time.time() + 90
            while not probe():
                assert time.time() < deadline
                time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def python():
    return environments.with_ibstack() / "bin/python"


def test_the_usual_program(alice, lab, python):
    alice.write("helper.py", "import os, sys\ndef facts(): return [sys.prefix, os.environ['YEAR'], os.environ['STEP']]")
    alice.write("dask/jobqueue.yaml", "jobqueue: {slurm: {queue: batch, walltime: '00:20:00', cores: 64}}")
    code = """
        import dask, helper, urllib.request
        from distributed import LocalCluster
        dask.config.set({"distributed.worker.memory.target": 0.45})
        cluster = SLURMCluster(
            cores=4, processes=2, memory="2GiB", job_extra_directives=["--comment=tides"],
            job_script_prologue=["false", "export STEP=two"], local_directory="$PWD/spill-$SLURM_JOB_ID",
            scheduler_options={"dashboard_address": ":8899"},
        )
        facts = {"empty": queue("%j"), "script": cluster.job_script()}
        client = Client(cluster)
        cluster.scale(3)
        client.wait_for_workers(4, timeout=120)
        facts["jobs"] = queue("%P %C %m %l %k")
        facts["workers"] = [[w["nthreads"], w["memory_limit"]] for w in cluster.scheduler_info["workers"].values()]
        facts["inherited"] = client.submit(helper.facts).result()
        facts["target"] = client.submit(dask.config.get, "distributed.worker.memory.target").result()
        facts["large"] = len(client.gather(client.scatter(b"x" * 2**22, direct=True), direct=True))

        child = "import sys; from distributed import Client; print(Client(sys.argv[1], timeout=5).submit(abs, -7).result())"
        words = [sys.executable, "-c", child, cluster.scheduler_address]
        facts["child"] = subprocess.check_output(words, text=True)
        facts["no key"] = subprocess.run(words, env={}, capture_output=True).returncode
        with Client(cluster.scheduler_address) as second:
            facts["links"] = [cluster.dashboard_link, client.dashboard_link, second.dashboard_link]
        facts["page"] = urllib.request.urlopen(cluster.dashboard_link).status
        with LocalCluster(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=":0") as other:
            with Client(other.scheduler_address) as local:
                facts["other cluster"] = local.submit(abs, -1).result()

        facts["logs"] = sorted(cluster.get_logs())[:2]
        facts["same client"] = cluster.get_client() is client
        panel = cluster._widget().children[1]
        facts["widget"] = panel.children[0].value
        size, button = panel.children[1].children[0].children
        kept = client.submit(abs, -3)
        size.value = 2
        button.click()
        until(lambda: len(queue("%j")) == 1)
        facts["kept"] = kept.result()
        cluster.scale(0)
        until(lambda: not queue("%j"))
        cluster.scale(cores=1)
        cluster.wait_for_workers(2)
        facts["again"] = kept.result(60)
        print(json.dumps(facts))
    """
    # Dask shares one folder in /tmp among all accounts, and complains of what other tests have left there.
    variables = {"YEAR": "2025", "DASK_CONFIG": alice.folder / "dask", "DASK_TEMPORARY_DIRECTORY": alice.folder}
    result = alice.run(python, alice.write("usual.py", PRELUDE + code), env=variables, timeout=300)
    facts = json.loads(result.stdout)
    assert {"#SBATCH -p batch", "##SBATCH --partition=batch"} <= set(facts.pop("script").splitlines())
    (link,) = set(facts.pop("links"))
    assert link.startswith("http://198.19.0.254:8899/")
    assert "Workers: 4 of 4" in facts.pop("widget")
    assert facts == {
        "empty": [],
        "jobs": ["batch 4 2G 20:00 tides"] * 2,
        "workers": [[2, 2**30]] * 4,
        "inherited": [str(python.parents[1]), "2025", "two"],
        "target": 0.45,
        "large": 2**22,
        "child": "7\n",
        "no key": 1,
        "page": 200,
        "other cluster": 1,
        "logs": ["Cluster", "Scheduler"],
        "same client": True,
        "kept": 3,
        "again": 3,
    }
    assert result.stderr == ""
    assert lab.jobs() == []  # It never called close().
    assert alice.status()["state"] == "stopped"


@pytest.mark.slow
def test_adapting_from_none_and_back_with_await_on_the_oldest_dask(alice, lab):
    code = """
        import asyncio

        async def main():
            async with SLURMCluster(cores=2, processes=2, memory="1GB", asynchronous=True) as cluster:
                try:
                    await cluster.wait_for_workers(1, timeout="0.2s")
                except TimeoutError as error:
                    early = str(error)
                adaptive = cluster.adapt(maximum_jobs=2)
                async with Client(cluster, asynchronous=True) as client:
                    tasks = client.map(lambda n: time.sleep(0.3) or n, range(150))
                    await cluster.wait_for_workers(4, timeout=120)
                    most, total = len(queue("%j")), sum(await client.gather(tasks))
                    del tasks
                    await asyncio.to_thread(until, lambda: not queue("%j"))
                    await cluster.scale(jobs=1)
                    later = await client.submit(abs, -5)
            assert early == "Only 0/1 workers arrived after 0.2s"
            print(json.dumps([adaptive.minimum, adaptive.maximum, total, most, later, cluster.status.name, queue("%j")]))

        asyncio.run(main())
    """
    variables = {"PYTHONPATH": f"{REPOSITORY}:{environments.cryptography_for_ocean()}"}
    facts = alice.program(environments.ocean() / "bin/python", PRELUDE + code, env=variables)
    assert facts == [0, 4, sum(range(150)), 2, 5, "closed", []]


@pytest.mark.slow
def test_nodes_that_cannot_reach_this_host_are_told_of_scheduler_where(alice, lab, python):
    code = """
        import ibstack
        with SLURMCluster(1, cores=1, memory="1GB", scheduler_options={"host": "127.0.0.1"}) as cluster:
            try:
                Client(cluster).wait_for_workers(1)
            except ibstack.IbstackError as error:
                said = str(error)
        with SLURMCluster(1, cores=1, memory="1GB", settings={"scheduler": {"where": "job"}}) as cluster:
            print(json.dumps([said, Client(cluster).submit(abs, -2).result(), len(queue("%j"))]))
    """
    said, result, jobs = alice.program(python, PRELUDE + code)
    assert "cannot be reached" in said
    assert "scheduler.where" in said
    assert (result, jobs) == (2, 2)


@pytest.mark.slow
def test_the_commands_work_on_a_python_of_condas(alice, python):
    """It lacks calls that the system's has."""
    words = ["exec", "--no-run", "--", "python", "-c", "import os; print(os.environ['YEAR'])"]
    assert alice.run(python.with_name("ibstack"), *words, env={"YEAR": "2025"}).stdout == "2025\n"
