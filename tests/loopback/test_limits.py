"""What a run needs of its nodes: RDMA if it is required, and open files."""

import pytest


def test_required_rdma_fails_on_nodes_without_it(alice):
    result = alice.ibstack("submit", "--rdma", "require", "--wait", check=False)
    assert result.returncode == 1
    assert "RDMA is required, but there is no RDMA device" in result.stderr


@pytest.mark.slow
def test_too_few_open_files_for_the_size_is_an_error(alice):
    result = alice.ibstack("submit", "--workers", "100", "--prologue", "ulimit -n 200", "--wait", check=False)
    assert "may open 200 files, and a scheduler with 100 workers needs about 556" in result.stderr


@pytest.mark.slow
def test_the_scheduler_outlives_more_clients_than_it_may_open_files(alice):
    alice.submit("--prologue", "ulimit -n 300")
    assert (
        alice.client("""
        from distributed import Client
        for _ in range(160):
            Client(client.scheduler.address, security=client.security, set_as_default=False).close()
        answer(client.submit(abs, -1).result())
    """)
        == 1
    )
