"""GPU runs on real Slurm, with the real dask-cuda on the stand-ins of tests/lab/gpus.py. No GPU takes part."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab import gpus
from tests.lab.accounts import REPOSITORY
from tests.lab.gpus import gpu_workers, run_client

pytestmark = pytest.mark.slow

WITH_GPU = {"CUDA_VISIBLE_DEVICES": "3"}


@pytest.fixture(scope="module")
def cuda_settings(lab):
    folder = lab.folder / "no-gpu"
    variables = gpus.make_stand_ins(folder)
    ask = "from ibstack.runtime.gpu.devices import offered_options; print(*offered_options())"
    offered = subprocess.check_output(
        [sys.executable, "-c", ask], cwd=REPOSITORY, env=os.environ | variables, text=True
    )
    image, manifest = gpus.label_as_cuda(lab.image, folder, offered.split())
    return {"image": str(image), "bind": [manifest, *gpus.binds_into_image(folder)]}


@pytest.fixture
def user(alice, cuda_settings):
    alice.write("ibstack.yaml", json.dumps(cuda_settings))
    return alice


def test_gpu_and_cpu_workers_under_a_scheduler_with_no_gpu(user, lab):
    user.write(
        "start.py",
        """
        def dask_setup(worker):
            worker.preloaded = True
        """,
    )
    settings = ["--set", "gpu.rmm_pool_size=50%", "--set", "gpu.type=a100", "--preload", "start.py"]
    settings += ["--protocol", "ucx"]  # tests/loopback has the default, tls-ucx.
    # Eight processes that each spin a core would starve the other tests. tests/slow keeps the default.
    for variable in ("UCXPY_PROGRESS_MODE=thread", "UCXPY_ENABLE_PYTHON_FUTURE=1", "UCX_WARN_UNUSED_ENV_VARS=n"):
        settings += ["--set", f"ucx.env={variable}"]
    submitted = user.ibstack("submit", "--gpus-per-node", 2, "--workers", 3, "--cpu-workers", 1, *settings, "--wait")
    assert "no authentication" in submitted.stderr
    assert sorted(lab.jobs("%b")) == ["N/A", "N/A", "gres:gpu:a100:1", "gres:gpu:a100:2"]

    workers = gpu_workers(user, 3)
    assert {w["name"]: w["sends_gpu_memory"] for w in workers} == {"0.0-0": True, "0.0-1": True, "1.0-0": True}
    for worker in workers:
        assert (worker["pool_size"], worker["device_memory_limit"]) == (20 * 2**30, 32 * 2**30)
        assert (worker["ucx_tls"], worker["ucx_net_devices"]) == ("sm,tcp,self,cuda", "ib0")
    assert "20 GiB Pool on Cuda" in user.ibstack("status").stdout

    seen = run_client(
        user,
        """
        def facts(dask_worker=None):
            import rmm
            pool = getattr(rmm.mr.get_current_device_resource(), "pool_size", lambda: None)()
            has_context = counted("contexts") and not counted("ucx_came_first")
            return [os.environ["UCX_TLS"], bool(has_context), pool, getattr(dask_worker, "preloaded", None)]

        def make():
            import cupy
            return cupy.asarray([1, 2, 3])

        async def echo(address, dask_worker):
            (back,) = await dask_worker.rpc(address).echo(data=[distributed.protocol.to_serialize(make())])
            return back.tobytes() == make().tobytes()

        def went_by_host(fetch):
            sender = lambda: client.submit(counted, "bytes_to_host", workers=["0.0-0"], pure=False).result()
            before = sender()
            assert fetch() == [1, 2, 3]
            return sender() > before

        names = {name: address for address, name in client.run(lambda dask_worker: dask_worker.name).items()}
        array = client.submit(make, workers=["0.0-0"])
        answer({
            "workers": [client.run(facts)[names[name]] for name in sorted(names)],
            "scheduler": client.run_on_scheduler(facts),
            "client": facts(),
            "by resource": [
                client.submit(lambda: distributed.get_worker().name, resources={kind: 1}, pure=False).result()[0]
                for kind in ("GPU", "CPU")
            ],
            "by host between GPUs": [
                went_by_host(lambda: client.submit(lambda array: array.tolist(), array, workers=[name], pure=False).result())
                for name in ("1.0-0", "0.0-1")
            ],
            "back from verify's echo": [*client.run(echo, names["1.0-0"], workers=[names["0.0-0"]]).values()],
            "by host to the client": went_by_host(lambda: client.submit(make, workers=["0.0-0"], pure=False).result().tolist()),
        })
        """,
        WITH_GPU,
    )
    on_gpu = [["sm,tcp,self,cuda", True, 20 * 2**30, True]] * 3
    assert seen.pop("by resource") in (["0", "2"], ["1", "2"])
    assert seen == {
        "workers": [*on_gpu, ["sm,tcp,self", False, None, True]],
        "scheduler": ["sm,tcp,self", False, None, None],
        "client": ["sm,tcp,self,cuda", True, 256 * 2**20, None],
        "by host between GPUs": [False, False],
        "back from verify's echo": [True],
        "by host to the client": True,
    }
    assert workers[0]["device"] != workers[1]["device"]

    paths = {
        path["path"]: path for path in json.loads(user.ibstack("verify", "--json", "--size", "1MiB").stdout)["paths"]
    }
    assert all(paths[f"CuPy {where}"]["transports"] for where in ("in a node", "between nodes"))

    assert user.ibstack("logs", "--errors").stdout == ""


def test_a_cpu_image_is_refused_before_queueing(alice, lab):
    result = alice.ibstack("submit", "--gpus-per-node", 1, check=False)
    assert (result.returncode, lab.jobs()) == (2, [])
    assert "is a CPU image" in result.stderr
    assert "ibstack build --cuda" in result.stderr


def test_doctor_compares_the_driver_with_the_image(user, cuda_settings):
    def checks(*words):
        report = json.loads(user.ibstack("doctor", "--json", "--gpus-per-node", 1, *words, check=False).stdout)
        return {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}

    assert checks()["GPU driver"][0] == "warning"  # as on a login node
    # The stand-in driver answers only where this variable is set.
    found = checks("--env", "CUDA_VISIBLE_DEVICES=0,1")
    assert found["GPU driver"] == ("ok", "host: driver 550.0 (up to CUDA 12.4); image: CUDA 12")
    assert (found["GPUs"], found["GPUDirect RDMA"][0]) == (("ok", "2 x Stand-in"), "skipped")
    # A job has the variable from Slurm. There, a missing driver is more than a warning.
    assert checks("--job")["GPU driver"][0] == "ok"
    user.write("ibstack.yaml", json.dumps(cuda_settings | {"bind": cuda_settings["bind"][:-1]}))
    assert checks("--job")["GPU driver"][0] == "failed"
