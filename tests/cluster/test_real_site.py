"""A lab like a real site: today's Slurm with accounting, nodes that reserve cores and memory, and a second cluster."""

import json
import os
import re
import shutil

import pytest

from tests.lab import accounts, faults
from tests.lab.accounts import ALICE, REPOSITORY
from tests.lab.cluster import eventually, running_cluster, with_accounting
from tests.lab.faults import nodes

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real site")]  # one lab for all
HARDWARE = """\
NodeName=n[1-3] Port=[7001-7003] CPUs=64 Sockets=2 CoresPerSocket=16 ThreadsPerCore=2 RealMemory=256000 \
MemSpecLimit=16384 CoreSpecCount=2 Gres=gpu:a100:4
NodeName=n[4-4] Port=[7004-7004] CPUs=16 Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=64000 \
MemSpecLimit=4000 Gres=gpu:a100:4"""
PARTITIONS = """\
PartitionName=threads Nodes=n[1-3] MaxTime=120
PartitionName=cores Nodes=n4 MaxTime=30
PartitionName=whole Nodes=n[1-3] MaxTime=120 OverSubscribe=EXCLUSIVE"""
FILTER = """
function slurm_job_submit(job, partitions, uid)
    job.partition = "cores"
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""
WORDY_SBATCH = """\
    #!/bin/bash
    for word; do if [ "$word" = --parsable ]; then echo "unknown option" >&2; exit 1; fi; done
    echo "Hours left this month:"; echo 1500
    sbatch "$@" | sed 's/Submitted batch job \\(.*\\)/Request <\\1> is on its way/'
    echo 42
"""
WORDY_SQUEUE = '#!/bin/bash\necho "=== maintenance | on | Monday | 9 | to | 5 | do | plan ==="; exec squeue "$@"'


@pytest.fixture(scope="module")
def lab(image):
    accounts.require("slurmctld", "slurmd", "munged", "gcc", "ip")
    slurm = with_accounting(os.environ.get("IBSTACK_TEST_SLURM", "trixie"))
    with running_cluster(image, **slurm, SECOND_CLUSTER=1, HARDWARE=HARDWARE, EXTRA_CONF=PARTITIONS) as cluster:
        cluster.root.run("sacctmgr", "-i", "add", "qos", "long")
        cluster.root.run("sacctmgr", "-i", "modify", "user", ALICE, "set", "qos=normal,long", "defaultqos=normal")
        yield cluster


def plan(user, *words):
    """The options of the first worker job, once Slurm has said that it would take the jobs."""
    result = user.ibstack("submit", "--dry-run", "--json", *words)
    assert "would refuse" not in result.stderr and "Slurm expects to start" in result.stderr, result.stderr
    job = next(job for job in json.loads(result.stdout)["jobs"] if job["role"] == "workers")
    return dict(word.partition("=")[::2] for word in job["argv"] if word.startswith("--"))


def refusal(user, *words):
    result = user.ibstack("submit", *words, check=False)
    assert result.returncode == 2, result.stderr
    return result.stderr


def queue_held(user, count, *options):
    user.run(
        "sbatch", "--hold", f"--array=1-{count}", "--job-name=other", "--output=/dev/null", *options, "--wrap=true"
    )


def test_the_main_job_behind_a_sites_wrappers_and_start_up_files(alice, lab):
    sbatch, squeue = alice.write("wrap/sbatch", WORDY_SBATCH, 0o755), alice.write("wrap/squeue", WORDY_SQUEUE, 0o755)
    alice.write(
        "rc", "ls /absent\nset -eC\nrun=x host=x image=x node=9 IFS=:\nrm() { :; }\nexport SEEN=yes\nset +e; false"
    )
    slurm = {"submit_command": str(sbatch), "queue_command": str(squeue), "omit": ["--parsable", "--cpus-per-task"]}
    alice.write("ibstack.yaml", json.dumps({"slurm": slurm, "prologue": "source /etc/profile\n. ./rc"}))
    status = alice.submit(*nodes(2, 3), "--nodes-per-job=2")
    assert (status["cluster"], [node["workers"] for node in status["nodes"]]) == ("lab", [3, 3])
    shutil.copytree(REPOSITORY / "examples", alice.folder / "examples")
    assert "28000000" in alice.ibstack("exec", "--", "python", "examples/scatter.py").stdout
    assert alice.client("answer(client.submit(os.getenv, 'SEEN').result())") == "yes"
    alice.ibstack("scale", 7, "--wait")
    alice.ibstack("stop")
    faults.assert_nothing_is_left(alice)
    assert eventually(lambda: alice.run("sacct", "-nX", "--state=CD", "-S", "now-600", "-E", "now").stdout)


@pytest.mark.parametrize(
    ("words", "cpus"),
    [
        ("--workers=120", "60"),
        ("--workers=59 --set=slurm.memory_request=cpu", "60"),
        ("--workers=40 --threads=3 --set=slurm.memory_request=cpu", "60"),
        ("--workers=60 --set=slurm.options=--hint=nomultithread", "30"),
        ("--workers=60 --set=slurm.options=--threads-per-core=1 --set=slurm.memory_request=cpu", "30"),
        ("--workers=120 --partition=whole", "60"),
        ("--workers=16 --partition=cores --set=scheduler.partition=threads --time=10m", "16"),
    ],
)
def test_slurm_takes_the_default_plan_of_full_nodes(alice, words, cpus):
    assert plan(alice, *words.split())["--cpus-per-task"] == cpus


def test_workers_keep_within_what_a_job_gets_by_default(alice, lab):
    words = ["--workers=6", "--set=slurm.omit=--mem,--cpus-per-task", "--set=scheduler.options=--hold"]
    assert "each with 1 thread and 914 MiB" in alice.ibstack("submit", *words).stderr
    assert sorted(lab.jobs("%C %m")) == ["2 1000M", "6 1000M"]


def test_an_exclusive_partition_is_known(alice):
    assert "has room for 2 such nodes" in refusal(alice, "--partition=whole", "--workers=3", "--workers-per-node=1")


def test_limits_are_counted_as_slurm_counts_them(alice, lab):
    spread = ("--workers=2", "--workers-per-node=1")
    with faults.limited(lab, "qos", "normal", MaxSubmitJobsPerUser=3, MaxTRESPerUser="cpu=10"):
        queue_held(alice, 5, "--qos=long")
        assert plan(alice, *spread)["--array"] == "0-1"
        assert "need 12 CPUs, but QOS normal allows 10 CPUs" in refusal(alice, "--workers=10")
        queue_held(alice, 1)
        assert plan(alice, *spread)["--nodes"] == "2"
        assert "Left to Slurm" in alice.ibstack("submit", "--workers=10", "--no-check", "--dry-run").stderr
    with faults.limited(lab, "qos", "normal", MaxJobsPerAccount=2):
        assert plan(alice, *spread)["--nodes"] == "2"
    with faults.limited(lab, "user", f"{ALICE} where cluster=other", MaxSubmitJobs=1):
        assert plan(alice, *spread)["--array"] == "0-1"
        assert "MaxSubmitJobs of account physics" in refusal(alice, "--cluster=other")


def test_a_relative_qos_counts_in_percent(alice, lab):
    lab.root.run("sacctmgr", "-i", "add", "qos", "share", "flags=Relative", "MaxTRESPerUser=cpu=25")
    lab.root.run("sacctmgr", "-i", "modify", "user", ALICE, "set", "qos+=share")
    assert plan(alice, "--qos=share", "--workers=40")
    assert "QOS share allows 49 CPUs" in refusal(alice, "--qos=share", "--workers=60")


def test_a_filter_that_chooses_the_partition_and_hidden_nodes(alice, lab):
    (lab.folder / "job_submit.lua").write_text(FILTER)
    with faults.configured(lab, "JobSubmitPlugins=lua"):
        assert plan(alice, "--workers=20", "--min-workers=1", "--time=10m")["--cpus-per-task"] == "10"
        assert "partition cores allows 30m" in refusal(alice, "--time=1h")
    with faults.configured(lab, "PrivateData=accounts,jobs,nodes,usage,users"):
        assert plan(alice, "--partition=threads", "--workers=120")["--cpus-per-task"] == "60"


def test_a_run_on_another_cluster_is_asked_there_and_never_ended_from_here(alice, lab):
    there = {"SLURM_CONF": str(lab.folder / "other/slurm.conf")}
    alice.ibstack("submit", "--name=far", "--set=scheduler.options=--hold", env=there)
    assert (alice.status()["state"], alice.status()["reason"]) == ("pending", "it is on cluster other")
    assert "Left run far alone" in alice.ibstack("stop", "--all").stdout
    assert "is on cluster other" in alice.ibstack("stop", "far", check=False).stderr
    assert "still live" in refusal(alice, "--name=far")
    assert "Stopped" in alice.ibstack("stop", "far", env=there).stdout

    assert alice.submit(env={"SLURM_CLUSTERS": "other"})["cluster"] == "other"
    alice.ibstack("scale", 2, "--wait")
    assert (lab.jobs(), len(alice.run("squeue", "-h", env=there).stdout.splitlines())) == ([], 3)
    alice.ibstack("stop")
    assert alice.run("squeue", "-h", env=there).stdout == ""


def test_a_bundle_plans_as_its_site_does_and_names_nobody_else(alice, bob, lab):
    queue_held(bob, 1)
    lab.root.run("scontrol", "update", "NodeName=n2", f"Comment=ask {accounts.BOB}")
    alice.ibstack("doctor", "--bundle", "site.json")
    text = (alice.folder / "site.json").read_text()
    assert not re.search(f"{accounts.BOB}|munge|root", text)
    words = ("submit", "--dry-run", "--workers=120", "--name=same")
    live, saved = (
        re.sub(r"same\.\w+\.\w+", "", alice.ibstack(*words, *more).stdout) for more in ([], ["--site=site.json"])
    )
    assert live == saved
    if keep := os.environ.get("IBSTACK_TEST_KEEP_BUNDLES"):
        shutil.copy(alice.folder / "site.json", f"{keep}/slurm-{json.loads(text)['versions']['slurm'][:5]}.json")


def test_a_failed_prolog_is_named_and_its_job_replaced(alice, lab):
    prolog = lab.folder / "prolog"
    prolog.write_text('#!/bin/sh\n[ "$SLURMD_NODENAME" != n2 ]\n')
    prolog.chmod(0o755)
    try:
        with faults.configured(lab, f"Prolog={prolog}"):
            status = alice.submit(*nodes(2), "--set=scheduler.options=-wn1")
            assert any("on n2 ended before its script began, as when the site's Prolog" in n for n in status["notes"])
            alice.ibstack("stop")
            lab.root.run("scontrol", "update", "NodeName=n2", "State=RESUME")
            failed = alice.ibstack("submit", "--wait", "--set=scheduler.options=-wn2", check=False)
            assert "Prolog" in failed.stderr
    finally:
        lab.root.run("scontrol", "update", "NodeName=n2", "State=RESUME", check=False)


def test_a_reason_that_passes_ends_nothing(alice, lab):
    lab.root.run("scontrol", "update", "PartitionName=threads", "State=DOWN")
    alice.ibstack("submit", "--partition=threads", "--time=10m")
    lab.root.run("scontrol", "update", "PartitionName=threads", "State=UP", "MaxTime=5")
    eventually(lambda: "PartitionTimeLimit" in alice.status()["reason"])
    lab.root.run("scontrol", "update", "PartitionName=threads", "MaxTime=120")
    faults.wait_for_workers(alice, 1)


def test_at_the_limit_on_jobs_renewal_retires_first_and_keeps_the_data(alice, lab):
    with faults.limited(lab, "qos", "normal", MaxSubmitJobsPerUser=3):
        alice.submit(*nodes(2), "--renew", "--time=2m")
        first = faults.jobs(alice, "workers").keys()
        code = """
            data = client.scatter(list(range(8)))
            before = set(client.nthreads())
            while before & set(client.nthreads()) or len(client.nthreads()) < 2:
                time.sleep(1)
            answer(client.submit(sum, data).result())
        """
        assert alice.client(code, timeout=240) == 28
        assert not first & faults.jobs(alice, "workers").keys()


def test_under_min_time_retirement_follows_the_time_that_a_job_has_got(alice, lab):
    with faults.partition(lab, "brief"):
        lab.root.run("scontrol", "update", "PartitionName=brief", "MaxTime=1")
        alice.submit("--partition=brief", "--set=scheduler.partition=batch", "--time=1h", "--min-time=1m", "--renew")
        (first,) = faults.jobs(alice, "workers")
        code = """
            data, before = client.scatter(7), set(client.nthreads())
            while before & set(client.nthreads()):
                time.sleep(1)
            answer(data.result())
        """
        assert alice.client(code) == 7
        eventually(lambda: "COMPLETED" in alice.run("sacct", "-nXj", first).stdout)
