"""GPU workers, with the real dask-cuda on the stand-ins of tests/lab/gpus.py. No GPU takes part."""

import json

import pytest

from tests.lab import gpus
from tests.lab.accounts import REPOSITORY
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left
from tests.lab.gpus import gpu_workers, run_client


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return gpus.make_stand_ins(tmp_path_factory.mktemp("no-gpu"))


@pytest.fixture
def user(alice, stand_ins):
    alice.variables |= stand_ins | {"PYTHONPATH": f"{REPOSITORY}:{stand_ins['PYTHONPATH']}"}
    return alice


def test_gpu_and_cpu_workers_share_a_run_and_gpu_data_stays_off_the_host(user):
    user.submit("--gpus-per-node", 2, "--cpu-workers", 1, "--set", "gpu.rmm_pool_size=50%")
    workers = gpu_workers(user, 2)
    assert [(worker["device"], worker["pool_size"]) for worker in workers] == [("0", 20 * 2**30), ("1", 20 * 2**30)]
    assert run_client(
        user,
        """
        name = lambda: distributed.get_worker().name
        kinds = [client.submit(name, resources={kind: 1}, pure=False).result()[:3] for kind in ("GPU", "CPU")]
        array = client.submit(lambda: __import__("cupy").asarray([1]), workers=["0.0-0"])
        distributed.wait(array)
        so_far = lambda: client.submit(counted, "bytes_to_host", workers=["0.0-0"], pure=False).result()
        before = so_far()
        arrived = client.submit(lambda array: array.tolist(), array, workers=["0.0-1"]).result()
        answer([kinds, arrived, so_far() - before])
        """,
    ) == [["0.0", "1.0"], [1], 0]
    user.ibstack("stop")
    assert_nothing_is_left(user)


@pytest.mark.slow
def test_gpu_workers_restart_and_retire_on_tls_ucx(user, lab):
    user.submit("--gpus-per-node", 2, "--protocol", "tls-ucx", "--exclusive")
    before = gpu_workers(user, 2)
    assert [(worker["device"], worker["sends_gpu_memory"]) for worker in before] == [("0", True), ("1", True)]
    assert run_client(
        user,
        """
        pids = lambda: set(client.run(os.getpid).values())
        first = pids()
        client.restart(timeout=90)
        second = pids()
        # As the scheduler does with a worker that has missed its heartbeats.
        async def evict(dask_scheduler):
            await dask_scheduler.remove_worker(dask_scheduler.aliases["0.0-1"], stimulus_id="test")
        client.run_on_scheduler(evict)
        client.wait_for_workers(2, timeout=90)
        array = client.submit(lambda: __import__("cupy").asarray([1]), workers=["0.0-0"])
        so_far = lambda: client.submit(counted, "bytes_to_host", workers=["0.0-0"], pure=False).result()
        before = so_far()
        arrived = client.submit(lambda array: array.tolist(), array, workers=["0.0-1"]).result()
        by_host = so_far() - before
        answer([len(second), len(first & second), len(second & pids()), arrived, by_host])
        """,
    ) == [2, 0, 1, [1], 0]
    eventually(lambda: user.status()["nodes"][0]["restarts"] == 3)
    assert json.loads(user.ibstack("report", "--json").stdout)["deaths"] == []
    crash = "client.submit(lambda: os.path.exists('seen') or [open('seen', 'w'), os.abort()], key='crash').result()"
    run_client(user, f"answer({crash}); client.wait_for_workers(2)")
    (death,) = eventually(lambda: json.loads(user.ibstack("report", "--json").stdout)["deaths"])
    assert (death["task"], death["cause"]) == ("crash", "died of signal 6 (Aborted)")

    user.ibstack("scale", 1)
    gpu_workers(user, 1)
    eventually(lambda: user.status()["workers"] == 1)

    user.ibstack("stop")
    assert lab.jobs() == lab.processes("ibstack.runtime") == lab.processes("multiprocessing") == []
    assert "died unexpectedly" not in user.ibstack("logs").stdout


@pytest.mark.slow
def test_status_says_why_gpu_data_goes_through_the_host(user):
    user.submit("--gpus-per-node", 2, "--require-authentication", "--set", "ucx.env=UCX_MODULES=^cuda")
    assert [worker["sends_gpu_memory"] for worker in gpu_workers(user, 2)] == [False, False]
    assert "The GPU data of 2 workers goes through host memory, because a trial" in user.ibstack("status").stdout
    array = 'client.submit(lambda: __import__("cupy").asarray([1]), workers=["0.0-0"])'
    assert run_client(user, f'answer(client.submit(lambda a: a.tolist(), {array}, workers=["0.0-1"]).result())') == [1]


@pytest.mark.parametrize(
    ("has_driver", "message"),
    [
        (False, "there is no working NVIDIA driver"),
        pytest.param(True, "GPU worker 0.0-0 could not start: MemoryError: out of GPU memory", marks=pytest.mark.slow),
    ],
)
def test_a_gpu_job_that_cannot_work_fails_quickly_and_clearly(user, lab, has_driver, message):
    if not has_driver:
        del user.variables["LD_LIBRARY_PATH"]
    # The command's own limit is far below startup_timeout, so a run that only waited for that would fail here.
    result = user.ibstack("submit", "--gpus-per-node", 1, "--set", "gpu.rmm_pool_size=1TB", "--wait", check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "\nHint: " in result.stderr
    lab.wait_until_empty()
