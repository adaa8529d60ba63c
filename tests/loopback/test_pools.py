"""Several kinds of worker in one run."""

import pytest

from tests.lab import faults

SETTINGS = """
    workers: 1
    memory_per_worker: 1GiB
    adapt_wait: 3s
    pools:
      big: {adapt: "0:2", memory_per_worker: 3GB, threads: 2, workers_per_node: 1}
"""


def sizes(session):
    return {pool["name"]: pool["workers"] for pool in session.status()["pools"]}


def test_a_pool_follows_the_tasks_that_need_it_and_is_scaled_on_its_own(alice):
    alice.write("ibstack.yaml", SETTINGS)
    assert [pool["expected_workers"] for pool in alice.submit()["pools"]] == [1, 0]
    limits = alice.client("""
        from distributed import get_worker

        def meet(index):
            open(f"here-{index}", "w").close()
            while not os.path.exists(f"here-{1 - index}"):
                time.sleep(0.1)
            return get_worker().memory_manager.memory_limit, get_worker().state.nthreads

        answer(client.gather(client.map(meet, range(2), resources={"big": 1})))
    """)
    assert limits == [[3 * 10**9, 2]] * 2
    faults.wait_for_workers(alice, 1)
    assert "2 workers ready" in alice.ibstack("scale", "--pool", "big", "1", "--wait").stdout
    assert sizes(alice) == {"cpu": 1, "big": 1}
    assert "big   1 of 1" in alice.ibstack("status").stdout
    assert "did you mean big?" in alice.ibstack("scale", "--pool", "bigg", "1", check=False).stderr


@pytest.mark.slow
def test_a_pool_is_replaced_as_itself_and_its_tasks_fail_without_it(alice):
    alice.submit("--pools", "big.workers=1", "--pools", "big.memory_per_worker=3GB")
    (agent,) = (agent for agent in faults.runtimes(alice, "agent") if "big" in agent.cmdline())
    agent.kill()
    faults.wait_for_note(alice, "replacing it")
    faults.wait_for_workers(alice, 2)
    assert sizes(alice) == {"cpu": 1, "big": 1}
    alice.run("scancel", max(faults.jobs(alice, "workers"), key=lambda job: int(job.partition("_")[0])))
    faults.wait_for_workers(alice, 1)
    code = "answer([str(client.submit(abs, -1, resources={'big': 1}).exception(60)), client.submit(abs, -2).result()])"
    error, plain = alice.client(code)
    assert ("no worker is left" in error, plain) == (True, 2)


@pytest.mark.slow
def test_adapt_counts_the_resources_that_waiting_tasks_need(alice):
    """Each task is too short for Dask's own estimate to ask for a second worker."""
    alice.submit("--adapt", "0:3", "--workers-per-node", "1", "--resources", "slots=1")
    code = """
        def hold(_):
            while not os.path.exists("go"):
                time.sleep(0.1)

        futures = client.map(hold, range(8), resources={"slots": 1})
        client.wait_for_workers(3, timeout=60)
        open("go", "w").close()
        answer(len(client.gather(futures)))
    """
    assert alice.client(code) == 8
