"""Reading a site's limits, through stand-ins that replay Slurm's answers, and refusing what is over them."""

from pathlib import Path

import pytest

from ibstack.core.errors import InputError
from ibstack.core.planning.resources import plan_growth
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.units import GIB, MIB
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.site_reader import read_site
from tests.pure.login_node import LoginNode
from tests.pure.simulation import planned

BUNDLES = Path(__file__).with_name("bundles")
ENFORCED = "AccountingStorageEnforce = limits\n"
PARTITION = "PartitionName=main Default=YES MaxTime=1-00:00:00 State=UP"
NODES = "main|128|256000|300|(null)|ib\nmain|64|1024000|4|gpu:a100:4(S:0-1)|ib,fat\n"


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def site(node, *, config="", partition="", nodes=NODES, qos=None, queued=0):
    qos = {"Name": "normal"} | (qos or {})
    node.replay_slurm(
        config=ENFORCED + config,
        partitions=PARTITION.replace(" ", f" {partition} ", 1),
        nodes=nodes,
        qos=f"{'|'.join(qos)}\n{'|'.join(qos.values())}\n",
        associations="Account|Partition|QOS|Def QOS|MaxJobs|MaxSubmit|MaxWall\nphysics||normal,long|normal|||\n",
        queue="normal|physics|main|other\n" * queued + "long|physics|main|other\n" * 50,
    )


def worker_jobs(node, *words):
    jobs = node.json("submit", "--dry-run", *words)["jobs"]
    return [dict(word.split("=", 1) for word in job["argv"] if "=" in word) for job in jobs if job["role"] == "workers"]


@pytest.fixture
def real_site(node, shared_data):
    def replay(partitions):
        config, qos = (
            (shared_data / f"slurm/gcm-{name}.txt").read_text() for name in ("scontrol-config", "sacctmgr-qos")
        )
        node.replay_slurm(config=config, partitions=(shared_data / "slurm" / partitions).read_text(), qos=qos)
        return read_site(Slurm(SlurmSettings()))

    return replay


def test_a_real_sites_answers_are_read(real_site):
    read = real_site("gcm-scontrol-partition.txt")
    assert (read.array_limit, read.max_jobs) == (25000, 350000)
    assert [(p.name, p.is_default, p.max_time, p.max_nodes, p.qos, p.mean_cpus) for p in read.partitions.values()] == [
        ("partition1", True, 3 * 86400, None, "qos1", 80),
        ("partition2", False, 14 * 86400, 64, "", 96),
        ("partition3", False, 3 * 86400, None, "", 80),
    ]
    assert read.qos["normal3"].resources == {"MaxTRESPU": {"cpu": 512, "gres/gpu": 16, "mem": 3600 * GIB}}
    assert read.qos["normal5"].resources["GrpTRES"]["mem"] == 112.5 * 2**40


def test_a_real_sites_limits_are_kept(node, real_site):
    real_site("gcm-scontrol-partition.txt")
    assert worker_jobs(node, "--workers=2000", "--time=3d")[0]["--array"] == "0-24"
    for words, limit in {
        "--time=3d1m": "partition partition1 allows 3d",
        "--qos=normal3 --workers=600": "QOS normal3 allows 512 CPUs (MaxTRESPU)",
        "--qos=normal3 --workers=400 --memory-per-worker=10GiB": "QOS normal3 allows 3.516 TiB (MaxTRESPU)",
        "--qos=normal3 --workers=24 --gpus-per-node=8": "allows 16 GPUs",
        "--qos=normal4 --workers=5000": "allows 4,096 CPUs (GrpTRES)",
        "--partition=partition2 --workers=9600 --nodes-per-job=100": "allows 64 (MaxNodes)",
    }.items():
        assert limit in node.refusal("submit", "--dry-run", *words.split())
    real_site("gcm-scontrol-partition-large.txt")
    assert "no default partition" in node.refusal("submit", "--dry-run")
    assert node.ibstack("init").status == 0
    assert worker_jobs(node)[0]["--partition"] == "partition1"


@pytest.mark.parametrize(
    ("facts", "words", "expected"),
    [
        ({}, "--time=25h", "partition main allows 1d"),
        ({}, "--set=scheduler.time=2d", "scheduler.time is 2d"),
        ({"qos": {"MaxWall": "04:00:00"}}, "--time=5h", "QOS normal allows 4h"),
        ({"partition": "State=DRAIN"}, "", "takes no jobs"),
        ({}, "--constraint=fta", "no node of partition main has fta"),
        ({}, "--workers=256 --workers-per-node=128 --threads=2", "at most 64 fit"),
        ({}, "--memory-per-worker=2TB", "offer 128 CPUs and 250 GiB"),
        ({}, "--gpus-per-node=8", "has 8 GPUs: the most is 4"),
        ({}, "--set=scheduler.memory=2TB", "fit no node"),
        ({}, "--workers=256 --constraint=fat", "partition main has room for 3 such nodes beside the scheduler"),
        ({}, "--workers=40000", "has room for 300 such nodes"),
        ({}, "--constraint=fat --workers=8 --workers-per-node=1 --nodes-per-job=8", "partition main has 4"),
        ({"partition": "MaxCPUsPerNode=32"}, "--workers=64 --workers-per-node=64", "offer 32 CPUs"),
        ({"partition": "MinNodes=4"}, "", "needs 4 (MinNodes)"),
        ({"qos": {"MaxTRESPU": "cpu=512"}}, "--workers=512", "workers and their scheduler need 514 CPUs"),
        ({"qos": {"MaxTRESPU": "node=4"}}, "--workers=512 --exclusive", "need 5 nodes"),
        ({"qos": {"MaxTRES": "cpu=64"}}, "--workers=128", "a worker job needs 128 CPUs"),
        ({"qos": {"MaxSubmitPU": "10"}, "queued": 9}, "", "MaxSubmitJobs of QOS normal, 10, leaves room for 0"),
        ({"qos": {"MaxJobsPU": "4"}}, "--workers=1280 --nodes-per-job=1", "10 jobs, but MaxJobs of QOS normal"),
        ({"config": "MaxJobCount = 5", "partition": "MaxNodes=2"}, "--workers=1280", "MaxJobCount"),
        ({}, "--workers=8 --memory-per-worker=2G --set=slurm.options=--mem-per-cpu=1G", "come to 16 GiB"),
    ],
)
def test_an_impossible_request_is_refused_by_the_name_of_the_limit(node, facts, words, expected):
    site(node, **facts)
    assert expected in node.refusal("submit", *words.split())
    assert not (node.folder / "sbatch.calls").exists()


def test_workers_fit_the_partitions_commonest_node(node):
    site(node)

    def shape(*words):
        (job,) = worker_jobs(node, "--workers=1280", *words)
        return job["--array"], job["--cpus-per-task"]

    assert shape() == ("0-9", "128")
    assert shape("--threads=4") == ("0-39", "128")
    assert shape("--memory-per-worker=6GB") == ("0-29", "43")
    assert shape("--workers=150", "--constraint=ib&fat") == ("0-2", "50")
    site(node, partition="MaxMemPerCPU=1000")
    assert int(worker_jobs(node, "--workers=1280")[0]["--mem"][:-1]) <= 128_000


@pytest.mark.parametrize(
    "config", ["MaxArraySize = 101", "MaxArraySize = 9999\nSchedulerParameters = a,max_array_tasks=101"]
)
def test_arrays_are_split_at_the_limit(node, config):
    site(node, config=config)
    jobs = worker_jobs(node, "--workers=250", "--workers-per-node=1")
    assert [job["--array"] for job in jobs] == ["0-100", "0-100", "0-47"]


def test_the_scheduler_has_its_own_resources_and_the_sites_terms(node):
    def scheduler(*words):
        return set(node.json("submit", "--dry-run", *words)["jobs"][0]["argv"])

    terms = ["--account=a", "--qos=q", "--reservation=r", "--constraint=ib", "--partition=main"]
    assert set(terms) <= scheduler(*terms, "--exclusive") >= {"--cpus-per-task=2", "--mem=4098M", "--time=02:00:00"}
    node.write("ibstack.yaml", "scheduler: {partition: small, cpus: 8, memory: 16G, options: --account=b}")
    own = scheduler(*terms, "--exclusive")
    assert own >= {"--partition=small", "--cpus-per-task=8", "--mem=16384M", "--account=b", "--qos=q"}
    assert not own & {"--account=a", "--constraint=ib", "--exclusive"}


def test_a_site_without_arrays_gets_plain_jobs(node):
    site(node, config="MaxArraySize = 0")
    assert ["--array" in job for job in worker_jobs(node, "--workers=256")] == [False, False]


def test_200_nodes_go_into_the_jobs_that_a_submit_limit_leaves(node):
    site(node, qos={"MaxSubmitPU": "100"}, queued=20)
    jobs = worker_jobs(node, "--workers=25600")
    assert [(job["--array"], job["--nodes"]) for job in jobs] == [("0-65", "3"), ("0-0", "2")]
    assert "Each job has 3 nodes, because MaxSubmitJobs" in node.ibstack("submit", "--dry-run", "--workers=25600").err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"--mem": "8704M"}),
        ("--set=slurm.memory_request=cpu", {"--mem-per-cpu": "1088M"}),
        ("--set=slurm.memory_request=cpu --set=slurm.options=-c16", {"--mem-per-cpu": "544M"}),
        ("--set=slurm.memory_request=gpu --gpus-per-node=4", {"--mem-per-gpu": "2176M"}),
        ("--set=slurm.memory_request=none", {}),
        ("--set=slurm.omit=--mem", {}),
        ("--set=slurm.options=--mem-per-cpu=2G", {"--mem-per-cpu": "2G"}),
        ("--set=slurm.options=--mem=0", {"--mem": "0"}),
    ],
)
def test_there_is_one_memory_request_at_most(node, words, expected):
    site(node)
    (job,) = worker_jobs(node, "--workers=4", "--threads=2", "--memory-per-worker=2GiB", *words.split())
    assert {name: value for name, value in job.items() if name.startswith("--mem")} == expected
    assert job["--ntasks"] == "1"


def test_workers_keep_within_a_memory_option_of_the_users(node):
    site(node)
    words = ("submit", "--dry-run", "--workers=16", "--set=slurm.options=--mem=8704")
    assert f"1 node, each with 1 thread and {8192 * MIB // 16 // MIB} MiB" in node.ibstack(*words).err
    assert node.json(*words, "--memory-per-worker=2GiB")["nodes"] == 4


def test_no_memory_is_asked_for_where_slurm_does_not_know_it(node):
    site(node, nodes="main|16|1|8|(null)|(null)")
    jobs = node.json("submit", "--dry-run", "--workers=32")["jobs"]
    assert [word for job in jobs for word in job["argv"] if word.startswith("--mem")] == []


def test_a_dry_run_only_tests_and_tells_what_sbatch_would_refuse(node):
    site(node)
    assert "would refuse" not in node.ibstack("submit", "--dry-run").err
    calls = (node.folder / "sbatch.calls").read_text().splitlines()
    assert [call.split()[0] for call in calls] == ["--test-only"] * 2
    node.program("sbatch", "echo 'sbatch: error: --mem is not allowed here' >&2; exit 1")
    result = node.ibstack("submit", "--dry-run")
    assert "Slurm would refuse the workers job. sbatch failed: --mem is not allowed here" in result.err
    assert len(result.out.splitlines()) == 2


def test_a_dry_run_goes_on_where_slurm_is_installed_but_not_set_up(node):
    site(node)
    node.program("scontrol", "echo 'fatal: Could not establish a configuration source' >&2; exit 1")
    result = node.ibstack("submit", "--dry-run")
    assert (result.status, "Not checked against the cluster's limits" in result.err) == (0, True)


def test_init_writes_what_the_cluster_reports(node):
    site(node, qos={"MaxWall": "00:30:00"})
    assert node.ibstack("init").err == ""
    text = (node.folder / "ibstack.yaml").read_text()
    assert all(fact in text for fact in ("128 CPUs", "250 GiB", "QOS normal allows 30m"))
    (job,) = worker_jobs(node)
    assert (job["--partition"], job["--account"], job["--time"]) == ("main", "physics", "00:30:00")
    node.write("ibstack.yaml", text.replace("\n# ", "\n"))
    assert node.json("config")["prologue"] == "module load apptainer"


def test_no_check_leaves_the_limits_to_slurm(node):
    site(node, qos={"MaxTRESPU": "cpu=4"})
    for words in ("--workers=40000", "--time=2d", "--partition=unseen", "--constraint=new"):
        result = node.ibstack("submit", "--dry-run", "--no-check", "--workers=256", words)
        assert (result.status, "Note: Left to Slurm: " in result.err) == (0, True)
    jobs = node.json("submit", "--dry-run", "--no-check", "--workers=256", "--time=20h")["jobs"]
    assert {"--time=1-00:00:00"} < set(jobs[0]["argv"]) and {"--cpus-per-task=128"} < set(jobs[1]["argv"])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--set=slurm.omit=--cpus-per-task", {"--ntasks": "8", "--ntasks-per-node": "8"}),
        ("--set=slurm.omit=--cpus-per-task,--ntasks-per-node", {"--ntasks": "1", "--mincpus": "8"}),
        ("--set=slurm.options=-c4", {"--array": "0-1"}),
        ("--gpus-per-node=4 --set=slurm.options=--gres=tmp:9G", {"--gres": "gpu:4,tmp:9G"}),
        ("--min-time=10m", {"--time": "01:00:00", "--time-min": "00:10:00"}),
        ("--set=slurm.options=--clusters=b", {"--clusters": "b"}),
    ],
)
def test_workers_get_what_they_were_promised_whatever_the_options(node, words, expected):
    site(node)
    (job,) = worker_jobs(node, "--workers=8", *words.split())
    assert job.items() >= expected.items()


def test_a_dry_run_gives_the_core_hours_and_slurms_estimate(node):
    site(node)
    node.program(
        "sbatch",
        "echo 'sbatch: Job 9 to start at 2027-01-02T03:04:05 using 4 processors on nodes n in partition main' >&2",
    )
    found = node.json("submit", "--dry-run", "--workers=4", "--exclusive", "--time=2h")
    assert (found["core_seconds"], found["expected_start"]) == ((128 + 2) * 7200, "2027-01-02 03:04:05")


def test_cpu_workers_have_their_own_terms_and_count_in_the_total(node):
    words = ("--gpus-per-node=4", "--cpu-workers=100", "--constraint=fat", "--set=slurm.options=--gres-flags=x")
    site(node)
    assert [job.get("--gres-flags") for job in worker_jobs(node, *words)] == ["x"] * 2
    node.write("ibstack.yaml", "cpu_constraint: none")
    words += ("--cpu-options=[]",)
    gpu, cpu = worker_jobs(node, *words)
    assert (gpu["--constraint"], cpu.keys() & {"--constraint", "--gres-flags"}) == ("fat", set())
    site(node, qos={"MaxTRESPU": "cpu=105"})
    assert "need 110 CPUs" in node.refusal("submit", "--dry-run", *words)


def test_growing_the_gpu_workers_counts_the_cpu_workers(node):
    site(node, qos={"MaxTRESPU": "cpu=120"})
    facts = read_site(Slurm(SlurmSettings()))
    record = planned(site=facts, gpus_per_node=4, workers=4, cpu_workers=100).record
    assert plan_growth(record, facts, "gpu", size=4, more=4, held_jobs=2)
    with pytest.raises(InputError, match="need 126 CPUs"):
        plan_growth(record, facts, "gpu", size=4, more=8, held_jobs=2)


def test_a_site_can_require_authentication(node):
    node.write("site.yaml", "require_authentication: true")
    assert node.json("config", "--gpus-per-node=1")["protocol"] == "tls-ucx"
    assert "has no authentication" in node.refusal("config", "--protocol=tcp")
    assert "fixed by the site" in node.refusal("config", "--no-require-authentication")


def test_init_on_a_gpu_partition_chooses_the_safe_protocol(node):
    site(node)
    node.ibstack("init")
    assert node.json("config", "--gpus-per-node=4")["protocol"] == "tls-ucx"


@pytest.mark.parametrize("bundle", sorted(BUNDLES.glob("*.json")), ids=lambda path: path.stem)
def test_each_labs_bundle_plans_with_no_slurm(node, bundle):
    (job,) = worker_jobs(node, f"--site={bundle}", "--workers=120")
    assert (job["--cpus-per-task"], int(job["--mem"][:-1]) <= 256000 - 16384) == ("60", True)
    words = ("submit", "--dry-run", f"--site={bundle}", "--partition=whole", "--workers=3", "--workers-per-node=1")
    assert "has room for 2 such nodes" in node.refusal(*words)
    assert "is no bundle" in node.refusal(
        "submit", "--dry-run", f"--site={node.write('cut.json', bundle.read_text()[:99])}"
    )


def test_whole_nodes_count_whole_and_a_time_that_will_be_cut_is_said(node):
    site(node, qos={"MaxTRESPU": "cpu=200"})
    assert "need 258 CPUs" in node.refusal("submit", "--dry-run", "--workers=2", "--workers-per-node=1", "--exclusive")
    assert "get at most 1d" in node.ibstack("submit", "--dry-run", "--time=2d", "--min-time=1h").err


def test_a_mistyped_cluster_is_an_error(node):
    site(node)
    node.program("scontrol", "echo \"scontrol: error: No cluster 'othr' known by database.\" >&2; exit 1")
    assert "there is no cluster othr" in node.refusal("submit", "--dry-run", "--cluster=othr")


@pytest.mark.parametrize(
    ("partition", "asked", "most"), [("threads", 175, 174), ("threads", 180, 174), ("whole", 150, 120)]
)
def test_a_refusal_names_the_most_workers_that_fit(node, partition, asked, most):
    words = (f"--site={BUNDLES / 'slurm-24.11.json'}", f"--partition={partition}")
    assert f"ask for at most {most}," in node.refusal("submit", "--dry-run", *words, f"--workers={asked}")
    assert worker_jobs(node, *words, f"--workers={most}")


def test_a_scheduler_on_an_exclusive_partition_holds_its_whole_node(node):
    words = ("submit", "--dry-run", f"--site={BUNDLES / 'slurm-24.11.json'}", "--partition=whole", "--time=1h")
    assert node.json(*words)["core_seconds"] == (60 + 60) * 3600
    assert "takes a whole node of whole" in node.ibstack(*words).err
    assert node.json(*words, "--set=scheduler.partition=threads")["core_seconds"] == (60 + 2) * 3600


def test_a_plan_says_what_may_surprise(node):
    site(node)
    assert "for 5m to 10m." in node.ibstack("submit", "--dry-run", "--time=10m", "--min-time=5m").err
    mixed = ("submit", "--dry-run", "--gpus-per-node=4", "--cpu-workers=2", "--set=slurm.options=--gres=gpu:a100:4")
    assert "also get --gres=gpu:a100:4" in node.ibstack(*mixed).err
    assert "also get" not in node.ibstack(*mixed, "--cpu-options=[]").err
    assert "did you mean a100?" in node.refusal("submit", "--dry-run", "--gpus-per-node=1", "--set=gpu.type=h100")


def test_an_environment_that_is_misplaced_or_unknown(node):
    site(node)
    assert "come before the script" in node.ibstack("run", node.write("a.py", ""), "--python-env", "active").err
    assert "give its folder" in node.refusal("submit", "--dry-run", "--python-env=ocean")
