import pytest

from ibstack.runtime.agent.placement import place


@pytest.fixture
def sysfs(tmp_path):
    """Two sockets of two cores. As on Intel nodes, CPU n and n + 4 are threads of one core, and sockets alternate."""
    for cpu in range(8):
        topology = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 2}\n")
        (topology / "core_id").write_text(f"{cpu % 4 // 2}\n")
    return tmp_path


def test_a_worker_gets_whole_cores_of_one_socket(sysfs):
    assert place(4, range(8), 8, sysfs) == [{0, 4}, {2, 6}, {1, 5}, {3, 7}]
    assert place(2, range(8), 8, sysfs) == [{0, 2, 4, 6}, {1, 3, 5, 7}]


def test_only_the_cpus_of_the_mask_are_used(sysfs):
    assert place(2, {1, 5, 7}, 3, sysfs) == [{1}, {5, 7}]


@pytest.mark.parametrize(
    ("workers", "granted"), [(9, 9), (2, 2)], ids=["more workers than CPUs", "Slurm does not bind"]
)
def test_nothing_is_pinned_where_that_would_do_harm(sysfs, workers, granted):
    assert place(workers, range(8), granted, sysfs) == [set()] * workers
