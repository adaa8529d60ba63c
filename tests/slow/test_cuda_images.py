"""The CUDA images, built for real. Only the tests marked `gpu` use a GPU, and they skip without one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ibstack.host.images import lookup
from tests.lab import accounts, gpus
from tests.lab.cluster import running_cluster
from tests.lab.gpus import gpu_workers, run_client

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600), pytest.mark.xdist_group("cuda")]
BUILDS = {
    "cuda12": ("--cuda", "12"),
    "cuda13": ("--cuda", "13"),
    "cuda12-rapids-26.04": ("--cuda", "12", "--rapids", "26.04"),
}
DROPPED = ("--set", "gpu.jit_unspill=true", "--set", "gpu.shared_filesystem=false", "--set", "gpu.explicit_comms=true")
needs_gpu = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no NVIDIA GPU")


@pytest.fixture(scope="module")
def folder():
    """It keeps the images, so that only a change to their recipe builds them again."""
    accounts.require("ibstack", "apptainer", "debootstrap", "newuidmap", "slurmctld", "gcc")
    accounts.make_accounts()
    path = Path(os.environ.get("IBSTACK_TEST_CUDA_IMAGES") or accounts.TOOLS / "cuda-images")
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture(scope="module", params=BUILDS)
def flavour(request):
    return request.param


@pytest.fixture(scope="module")
def cuda_lab(folder, flavour):
    with running_cluster(gpus.cuda_image(folder, *BUILDS[flavour])) as lab:
        yield lab


@pytest.fixture
def user(cuda_lab):
    yield cuda_lab.session()
    cuda_lab.clear()


def manifest_of(image):
    return lookup.resolve(str(image), []).manifest


def test_the_image_has_one_ucx_with_cuda_and_verbs(user, cuda_lab, flavour):
    manifest, major = manifest_of(cuda_lab.image), flavour[4:6]
    assert manifest.flavour == flavour
    assert {"cuda", "ib", "ib_mlx5", "rdmacm"} <= set(manifest.transports)
    assert {"dask-cuda", f"rmm-cu{major}", f"cupy-cuda{major}x"} <= set(manifest.packages["pip"])
    assert f"libucx-cu{major}" not in manifest.packages["pip"]
    assert f"its module for CUDA {major}" in user.run("apptainer", "test", cuda_lab.image).stdout


def test_processes_with_no_gpu_work_beside_the_real_cuda_libraries(user):
    user.submit("--workers", 2, "--protocol", "ucx")
    assert user.client("import dask.array; answer(int(dask.array.ones(100, chunks=10).sum().compute()))") == 100
    assert user.ibstack("logs", "--errors", "--role", "workers").stdout == ""


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
def test_a_gpu_job_on_a_node_with_no_driver_fails_clearly(user, cuda_lab):
    result = user.ibstack("submit", "--gpus-per-node", 2, "--wait", check=False)
    assert result.returncode == 1
    assert "failed: there is no working NVIDIA driver" in result.stderr
    cuda_lab.wait_until_empty()


@pytest.fixture
def stand_ins(user):
    folder = Path(shutil.copytree(gpus.STAND_INS, user.folder / "no-gpu"))
    variables = gpus.make_driver(folder) | {"PYTHONPATH": str(folder), "STAND_IN_CUDA": "13000"}
    user.write("ibstack.yaml", json.dumps({"gpus_per_node": 2, "env": variables, "gpu": {"rmm_pool_size": "1GiB"}}))
    return variables


def python_with_a_stand_in_gpu(user, stand_ins, code):
    """Under a bare `apptainer exec`."""
    variables = [f"{name}={value}" for name, value in (stand_ins | {"CUDA_VISIBLE_DEVICES": "3"}).items()]
    script = user.write("script.py", code)
    output = user.run(
        "apptainer", "-q", "exec", user.lab.image, "env", *variables, "python", script, timeout=400
    ).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def test_a_scheduler_and_a_client_that_have_gpus_get_a_context_and_a_pool(user, stand_ins):
    user.submit("--gpus-per-node", 1, "--set", "scheduler.options=--gres=gpu:1", timeout=400)
    seen = python_with_a_stand_in_gpu(
        user,
        stand_ins,
        """
        import json, os, ibstack

        def facts():
            import ctypes, rmm
            driver = ctypes.CDLL("libcuda.so.1")
            counts = [ctypes.c_long.in_dll(driver, f"stand_in_{name}").value for name in ("contexts", "ucx_came_first")]
            return [os.environ["UCX_TLS"], counts, rmm.mr.get_current_device_resource().pool_size()]

        with ibstack.connect() as client:
            print(json.dumps({"0": client.run_on_scheduler(facts), "3": facts()}))
        """,
    )
    assert seen == {gpu: ["sm,tcp,self,cuda", [1, 0], 2**28] for gpu in "03"}


def test_a_local_cluster_runs_on_ucx_and_keeps_the_clients_pool_from_its_workers(user, stand_ins):
    assert python_with_a_stand_in_gpu(
        user,
        stand_ins,
        """
        import json, distributed, ibstack

        if __name__ == "__main__":
            allocator = lambda: type(__import__("rmm").mr.get_current_device_resource()).__name__
            with ibstack.local_cuda_cluster(gpu={"rmm_pool_size": 0}) as cluster, distributed.Client(cluster) as client:
                on_worker = client.submit(allocator, resources={"GPU": 1}).result()
                print(json.dumps({cluster.scheduler_address.split(":")[0]: [allocator(), on_worker]}))
        """,
    ) == {"ucx": ["PoolMemoryResource", "CudaMemoryResource"]}


def test_the_images_own_dask_cuda_starts_workers_on_stand_ins(user, stand_ins, flavour):
    is_old = "rapids" in flavour
    if not is_old:
        refused = user.ibstack("submit", *DROPPED, check=False)
        assert refused.returncode == 2
        assert "no longer has this feature" in refused.stderr
    options = DROPPED if is_old else ()
    user.submit(*options, timeout=400)
    assert [(w["pool_size"], w["device_memory_limit"]) for w in gpu_workers(user, 2)] == [(2**30, 32 * 2**30)] * 2
    assert run_client(
        user,
        """
        import dask, sys
        stores = client.run(lambda dask_worker: type(dask_worker.data).__name__)
        answer([*stores.values(), dask.config.get("explicit-comms", False), "dask_cuda.explicit_comms" in sys.modules])
        """,
    ) == [*["ProxifyHostFile" if is_old else "DeviceHostFile"] * 2, is_old, is_old]


@pytest.mark.parametrize("protocol", ["tls-ucx", "tls"])
def test_the_images_own_serialisers_move_cupy_arrays_on_stand_ins(user, stand_ins, protocol):
    user.submit("--protocol", protocol, timeout=400)
    assert run_client(
        user,
        """
        array = client.submit(lambda: __import__("cupy").asarray([1, 2]), workers=["0.0-0"])
        by_host = lambda: client.submit(counted, "bytes_to_host", workers=["0.0-0"], pure=False).result()
        before = by_host()
        answer([client.submit(lambda array: array.tolist(), array, workers=["0.0-1"]).result(), by_host() - before])
        """,
    ) == [[1, 2], 16 * (protocol == "tls")]


def test_doctor_refuses_a_driver_that_is_older_than_the_image(user, flavour):
    gpus.make_driver(user.folder)
    words = ["--bind", gpus.driver_bind(user.folder), "--env", "CUDA_VISIBLE_DEVICES=0"]
    report = json.loads(user.ibstack("doctor", "--json", *words, check=False).stdout)
    (check,) = (check for check in report["checks"] if check["name"] == "GPU driver")
    assert (check["status"], "--cuda 12" in check["hint"]) == (
        ("failed", True) if flavour == "cuda13" else ("ok", False)
    )


def test_cudf_comes_through_the_package_options(folder):
    base = gpus.cuda_image(folder, *BUILDS["cuda12"])
    image = gpus.cuda_image(folder, "--from", str(base), "--pip", "dask-cudf-cu12")
    before, after = manifest_of(base), manifest_of(image)
    assert before.packages["pip"].items() < after.packages["pip"].items()
    assert after.packages["pip"]["cudf-cu12"].startswith("26.10.")
    assert "libucx-cu12" not in after.packages["pip"]
    assert (after.flavour, after.gpu_options) == (before.flavour, before.gpu_options)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("protocol", ["ucx", "tls-ucx"])
def test_on_a_gpu_a_run_computes_with_cupy(user, protocol):
    driver = json.loads(user.ibstack("doctor", "--json", "--gpus-per-node", 1, "--job").stdout)["checks"]
    assert next(check["status"] for check in driver if check["name"] == "GPU driver") == "ok"
    user.submit("--gpus-per-node", 1, "--protocol", protocol, "--set", "gpu.rmm_pool_size=1GiB", timeout=400)
    (worker,) = gpu_workers(user, 1)
    assert worker["pool_size"] == 2**30 <= worker["memory_used"]
    # The client has a GPU, and the scheduler between it and the worker has none.
    assert run_client(
        user,
        """
        import cupy
        doubled = client.submit(lambda array: array @ cupy.eye(100) * 2, client.scatter(cupy.ones((100, 100))))
        answer([type(doubled.result()).__module__, float(doubled.result().sum())])
        """,
    ) == ["cupy", 20000]
    paths = json.loads(user.ibstack("verify", "--json").stdout)["paths"]
    assert [path["intact"] for path in paths if path["path"].startswith("CuPy")] == [True]


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_a_local_cluster_spills_and_computes(user, cuda_lab):
    user.write(
        "local.py",
        """
        import dask, dask.array, distributed, ibstack

        if __name__ == "__main__":
            settings = {"rmm_pool_size": "1GiB", "device_memory_limit": "64MiB", "log_spilling": True}
            with ibstack.local_cuda_cluster(gpu=settings) as cluster, distributed.Client(cluster):
                with dask.config.set({"array.backend": "cupy"}):
                    ones = dask.array.ones(2**27, chunks=2**22).persist()
                    distributed.wait(ones)
                    print(int(ones.sum().compute()))
        """,
    )
    result = user.run("apptainer", "-q", "exec", "--nv", cuda_lab.image, "python", "local.py", timeout=400)
    assert str(2**27) in result.stdout.split()
    assert "from GPU to host" in result.stderr
