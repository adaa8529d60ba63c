"""Plans for pools, for jobs that name several partitions, and for partitions that are closed to some."""

import pytest

from tests.pure.login_node import LoginNode

PARTITIONS = """\
PartitionName=short Default=YES MaxTime=01:00:00 AllowAccounts=ALL AllowQos=ALL
PartitionName=long MaxTime=2-00:00:00 AllowAccounts=ALL
PartitionName=himem MaxTime=12:00:00 AllowAccounts=ALL
PartitionName=owned MaxTime=12:00:00 AllowAccounts=geo,ocean AllowQos=paid
"""
NODES = "".join(
    f"{name}|{cpus}|{memory}|8|{gres}|(null)\n"
    for name, cpus, memory, gres in [
        ("short", 128, 256000, "(null)"),
        ("long", 64, 256000, "gpu:4"),
        ("himem", 32, 2000000, "(null)"),
        ("owned", 64, 256000, "(null)"),
    ]
)


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    node = LoginNode(tmp_path, monkeypatch, capsys)
    node.replay_slurm(partitions=PARTITIONS, nodes=NODES)
    return node


def options(node, *words):
    return [set(job["argv"]) for job in node.json("submit", "--dry-run", *words)["jobs"]]


def test_each_pool_is_planned_for_its_own_partition(node):
    node.write(
        "ibstack.yaml",
        """
        workers: 200
        workers_per_node: 100
        slurm: {options: [--switches=1]}
        pools:
          big: {workers: 2, memory_per_worker: 500GB, partition: himem, time: 30m}
        """,
    )
    _, small, big, gpus = options(
        node, "--set", "pools.big.workers=3", "--pools=a.gpus_per_node=2", "--pools=a.partition=long"
    )
    assert {"--array=0-1", "--cpus-per-task=100", "--time=01:00:00"} <= small
    assert {"--partition=himem", "--cpus-per-task=3", "--mem=1431024M", "--time=00:30:00", "--switches=1"} <= big
    assert {"--partition=long", "--gres=gpu:2"} <= gpus


@pytest.mark.parametrize(
    ("pools", "words"),
    [
        ("{big: {memory_per_worker: 500GB}}", "pool big: a node with 1 worker needs"),
        ("{big: {memory_per_workr: 1GB}}", "did you mean memory_per_worker?"),
        ("{big: {workers: many}}", "big.workers: "),
        ("{big: 2}", "pool big needs keys"),
        ("{gpu: {workers: 1}}", "cannot name a pool"),
        ("{big: {workers: 5, adapt: '0:2'}}", "in pool big, 5 workers are outside"),
    ],
)
def test_a_bad_pool_is_refused_by_name(node, pools, words):
    node.write("ibstack.yaml", f"pools: {pools}")
    assert words in node.refusal("submit", "--dry-run")


def test_a_plan_fits_the_partition_that_can_take_it(node):
    _, workers = options(node, "--partition", "short,long", "--time", "5h", "--workers", "128")
    assert {"--partition=short,long", "--cpus-per-task=64", "--array=0-1"} <= workers
    assert "partition short allows 1h" in node.refusal(
        "submit", "--dry-run", "--partition", "short,himem", "--time", "1d"
    )


def test_a_closed_partition_is_refused_with_those_that_it_allows(node):
    ask = ("submit", "--dry-run", "--partition", "owned")
    assert "does not take account bio: it allows geo, ocean" in node.refusal(*ask, "--account", "bio")
    assert "does not take QOS free: it allows paid" in node.refusal(*ask, "--account", "geo", "--qos", "free")
    assert node.ibstack(*ask, "--account", "Ocean", "--qos", "paid").status == 0
    # Slurm also admits the children of an allowed account.
    node.program("sbatch", "echo 'sbatch: Job 1 to start at 2030-01-01T00:00:00 on nodes n1 in partition owned' >&2")
    assert node.ibstack(*ask, "--account", "ocean-students").status == 0
