"""GPU settings against the real dask-cuda and distributed-ucxx, on the stand-ins of tests/lab/gpus.py."""

import itertools
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

import pytest

from ibstack.core.errors import InputError
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.planning.image_fit import check_options
from ibstack.core.settings import gpu_options
from ibstack.core.settings.conflict_rules import conflicts
from ibstack.core.settings.sections import GpuSettings, UcxSettings
from ibstack.core.settings.spec import Spec
from tests.lab import gpus
from tests.lab.accounts import REPOSITORY

GIB = 2**30


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Runs code in a process that has dask-cuda. It finds its input in `given`, and sets `answer`."""
    stand_ins = gpus.make_stand_ins(tmp_path_factory.mktemp("no-gpu"))
    stand_ins["PYTHONPATH"] += f":{REPOSITORY}"
    answer_file = tmp_path_factory.mktemp("answer") / "answer.json"

    def run(code, given=None, **variables):
        # UCX writes its warnings to the standard output, in no fixed order with Python's.
        ending = f"open({str(answer_file)!r}, 'w').write(json.dumps(answer))"
        script = f"import json, os, sys\ngiven = json.load(sys.stdin)\n{textwrap.dedent(code)}\n{ending}"
        answer_file.unlink(missing_ok=True)
        env = os.environ | stand_ins | {"CUDA_VISIBLE_DEVICES": "0"} | variables
        result = subprocess.run(
            [sys.executable, "-c", script],
            input=json.dumps(given),
            cwd=REPOSITORY,
            env=env,
            text=True,
            capture_output=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(answer_file.read_text())

    return run


@pytest.fixture(scope="module")
def offered(ask):
    return ask("from ibstack.runtime.gpu.devices import offered_options; answer = offered_options()")


def gpu_spec(ucx=None, **gpu):
    return Spec(gpus_per_node=1, protocol="ucx", gpu=GpuSettings(**gpu), ucx=UcxSettings(**ucx or {}))


def arguments(spec, count=2):
    place = {"host": "127.0.0.1", "node": "0.3", "directory": Path("/scratch/a b"), "workdir": "/project"}
    return gpu_options.worker_arguments(spec, scheduler="ucx://127.0.0.1:1", gpus=count, memory=10**10, **place)


EVERYTHING = {
    "rmm_pool_size": 0.25,
    "rmm_maximum_pool_size": 1.0,
    "rmm_managed_memory": True,
    "rmm_async": True,
    "rmm_release_threshold": 3 * GIB,
    "rmm_log_directory": "rmm logs",
    "rmm_track_allocations": True,
    "device_memory_limit": 0,
    "enable_cudf_spill": True,
    "cudf_spill_stats": 2,
    "pre_import": ("cudf", "cupy"),
    "worker_class": "mine.Worker",
    "options": ("--set-rmm-allocator-for-libs=cupy",),
}


def test_dask_cudas_parser_reads_back_every_setting(ask):
    not_options = {"type", "cpus_per_worker", "log_spilling", "client_pool_size"}
    dropped = {"jit_unspill", "shared_filesystem", "explicit_comms"}
    assert set(EVERYTHING) == {field.name for field in fields(GpuSettings)} - not_options - dropped
    spec = Spec(threads=3, resources={"MEM": 1e10}, gpu=GpuSettings(**EVERYTHING))
    defaults, plain, full = ask(
        """
        from dask_cuda.cli import worker
        from dask_cuda.utils import parse_device_bytes, parse_device_memory_limit
        answer = [worker.make_context("worker", words).params for words in given]
        for values in answer:
            values["device_memory_limit"] = parse_device_memory_limit(values["device_memory_limit"])
            for name in ("rmm_pool_size", "rmm_maximum_pool_size", "rmm_release_threshold"):
                values[name] = parse_device_bytes(values[name])
        """,
        [[], arguments(Spec(), count=1), arguments(spec)],
    )
    assert {name: value for name, value in plain.items() if value != defaults[name]} == {
        "scheduler": "ucx://127.0.0.1:1",
        "host": "127.0.0.1",
        "name": "0.3-0",
        "memory_limit": "10000000000",
        "resources": "GPU=1",
        "local_directory": "/scratch/a b",
        "death_timeout": "600",
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    assert {name: value for name, value in full.items() if value != plain[name]} == {
        "name": "0.3",
        "nthreads": 3,
        "resources": "GPU=1 MEM=10000000000.0",
        "rmm_pool_size": 10 * GIB,
        "rmm_maximum_pool_size": 40 * GIB,
        "rmm_managed_memory": True,
        "rmm_async": True,
        "rmm_release_threshold": 3 * GIB,
        "rmm_log_directory": "/project/rmm logs",
        "rmm_track_allocations": True,
        "device_memory_limit": None,
        "enable_cudf_spill": True,
        "cudf_spill_stats": 2,
        "pre_import": "cudf,cupy",
        "worker_class": "mine.Worker",
        "rmm_allocator_external_lib_list": ["cupy"],
    }


def test_ibstack_refuses_what_dask_cuda_refuses_and_what_it_would_ignore(ask):
    values = {"rmm_pool_size": GIB, "rmm_maximum_pool_size": 2 * GIB, "rmm_release_threshold": GIB}
    values |= {"rmm_managed_memory": True, "rmm_async": True, "enable_nvlink": True}
    cases = [dict(chosen) for size in range(7) for chosen in itertools.combinations(values.items(), size)]
    refused_there = ask(
        """
        import asyncio, dask_cuda

        async def refuses(case):
            try:
                dask_cuda.CUDAWorker("tcp://127.0.0.1:1", **case)
            except ValueError:
                return True
            return False

        answer = [asyncio.run(refuses(case)) for case in given]
        """,
        cases,
    )
    assert 0 < sum(refused_there) < len(cases)
    for case, refused in zip(cases, refused_there, strict=True):
        ignored = "rmm_maximum_pool_size" in case and not case.keys() & {"rmm_pool_size", "rmm_async"}
        spec = gpu_spec({"nvlink": case.pop("enable_nvlink", None)}, **case)
        assert any(conflicts(spec)) == (refused or ignored), spec.gpu


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (Spec(gpus_per_node=1, protocol="tls", ucx=UcxSettings(infiniband=True)), "has no UCX"),
        (Spec(gpus_per_node=1, protocol="tcp", ucx=UcxSettings(nvlink=True)), "has no UCX"),
        (gpu_spec({"rdmacm": True}), "needs InfiniBand"),
        (gpu_spec(options=("--enable-nvlink",)), "ucx.nvlink"),
        (gpu_spec(options=("--rmm-pool-size=1GB",)), "gpu.rmm_pool_size"),
    ],
)
def test_switches_that_could_have_no_effect_are_refused(spec, words):
    assert words in str(next(conflicts(spec)))


def test_every_option_of_dask_cuda_is_either_a_setting_or_free(offered):
    assert {option for option in offered if option not in gpu_options.INSTEAD_OF_OPTION} == {
        "--dashboard",
        "--no-dashboard",
        "--dashboard-address",
        "--dashboard-prefix",
        "--multiprocessing-method",
        "--pid-file",
        "--set-rmm-allocator-for-libs",
        "--worker-port",
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"jit_unspill": True}, "gpu.enable_cudf_spill"),
        ({"shared_filesystem": False}, "--rapids 26.04"),
        ({"explicit_comms": True}, "dataframe.shuffle.method"),
        ({"options": ("--worker-prot=9000",)}, "did you mean --worker-port?"),
    ],
)
def test_what_this_dask_cuda_lacks_is_refused_with_its_replacement(offered, settings, words):
    check_options(GpuSettings(**EVERYTHING), offered, "it")
    with pytest.raises(InputError) as refusal:
        check_options(GpuSettings(**settings), offered, "it")
    assert words in refusal.value.hint


def test_manual_switches_give_the_cuda_transports_that_distributed_ucxx_would(ask):
    cases = [{"nvlink": n, "cuda_copy": c} for n in (True, False) for c in (True, False)]
    theirs = ask(
        """
        import dask
        from distributed_ucxx.ucxx import _prepare_ucx_config
        answer = []
        for case in given:
            with dask.config.set({"distributed-ucxx": {"tcp": True, "environment": {}} | case}):
                answer.append(_prepare_ucx_config()[0]["TLS"])
        """,
        cases,
    )
    for case, transports in zip(cases, theirs, strict=True):
        ours = UcxPolicy.resolve(gpu_spec(case), []).variables("lo", gpu=True)["UCX_TLS"]
        assert set(ours.split(",")) - {"sm", "self"} == set(transports.split(","))


@pytest.mark.parametrize(
    ("ucx", "gpu", "transports"),
    [
        ({}, True, "sm,tcp,self,cuda"),
        ({"env": {"UCX_TLS": "tcp,cuda_copy,cuda_ipc"}}, False, "tcp"),
        ({"env": {"UCX_TLS": "^sm,cuda_ipc"}}, False, "^sm"),
    ],
)
def test_distributed_ucxx_makes_a_context_before_ucx_only_where_there_is_a_gpu(ask, ucx, gpu, transports):
    assert ask(
        gpus.COUNTED
        + "import distributed_ucxx.ucxx as module; module.init_once()\n"
        + "answer = [module.ucxx.get_config()['TLS'], counted('contexts') and not counted('ucx_came_first')]",
        **UcxPolicy.resolve(gpu_spec(ucx), []).variables("lo", gpu=gpu),
    ) == [transports, gpu]


def test_gpus_are_those_that_slurm_names(ask):
    cases = ["2,0", "GPU-stand-in-3,MIG-stand-in-1", "NoDevFiles", "", "1,-1,2", "7", "GPU-other"]
    assert ask(
        """
        from ibstack import IbstackError
        from ibstack.runtime.gpu.devices import visible_gpus
        answer = []
        for os.environ["CUDA_VISIBLE_DEVICES"] in given:
            try:
                answer.append([f"{gpu.uuid} {gpu.bus}" for gpu in visible_gpus()])
            except IbstackError as error:
                answer.append(error.message)
        """,
        cases,
    ) == [
        ["GPU-stand-in-2 0000:fc:00.0", "GPU-stand-in-0 0000:fa:00.0"],
        ["GPU-stand-in-3 0000:fd:00.0", "MIG-stand-in-1 0000:fb:00.0"],
        [],
        [],
        ["GPU-stand-in-1 0000:fb:00.0"],
        "CUDA_VISIBLE_DEVICES names GPU 7, which the driver does not have.",
        "CUDA_VISIBLE_DEVICES names GPU GPU-other, which the driver does not have.",
    ]


def test_a_local_cluster_has_the_same_settings(ask, tmp_path):
    """On tls-ucx, since ucx:// would listen on every address; tests/slow has that."""
    (tmp_path / "mine.py").write_text("import distributed\nclass Mine(distributed.Worker): pass")
    (tmp_path / "ibstack.yaml").write_text(
        "partition: gpu\nworkers: 64\nprotocol: tls-ucx\ndashboard: off\ngpu:\n  rmm_async: true\n"
        "  rmm_maximum_pool_size: 50%\n  device_memory_limit: 1MiB\n  log_spilling: true\n  worker_class: mine.Mine\n"
    )
    assert ask(
        """
        os.chdir(given)
        sys.path += [given]
        import distributed, ibstack

        def spill(worker):
            import cupy, logging, re
            lines = []
            logging.getLogger("ibstack.spilling").addFilter(lambda line: lines.append(line.getMessage()))
            worker.data["large"] = cupy.asarray([0] * 2**21, dtype="u1")
            return [re.sub(".*moved ", "", line) for line in lines]

        def facts(dask_worker):
            import mine, rmm
            return {
                "device": os.environ["CUDA_VISIBLE_DEVICES"],
                "scheme": dask_worker.address.split("://")[0],
                "class": isinstance(dask_worker, mine.Mine),
                "allocator": type(rmm.mr.get_current_device_resource().upstream_mr).__name__,
                "spills": spill(dask_worker),
                "cpus": sorted(os.sched_getaffinity(0)),
            }

        with ibstack.local_cuda_cluster() as cluster, distributed.Client(cluster) as client:
            answer = [type(cluster).__name__, *sorted(client.run(facts).values(), key=str)]
            import http.client, urllib.parse
            link = urllib.parse.urlsplit(client.dashboard_link)
            assert client.dashboard_link == cluster.dashboard_link
            for path, code in ((link.path.replace("status", "json/identity.json"), 200), ("/json/identity.json", 403)):
                (page := http.client.HTTPConnection(link.netloc)).request("GET", path)
                assert page.getresponse().status == code
        try:
            ibstack.local_cuda_cluster(gpus_per_node=1, gpu={"pre_import": "absent"})
        except ibstack.IbstackError as error:
            answer.insert(0, error.message)
        """,
        str(tmp_path),
        CUDA_VISIBLE_DEVICES="GPU-stand-in-1,GPU-stand-in-3",
    ) == [
        "GPU worker GPU-stand-in-1 could not start: ModuleNotFoundError: No module named 'absent'.",
        "LocalCUDACluster",
    ] + [
        {
            "device": device,
            "scheme": "tls-ucx",
            "class": True,
            "allocator": "CudaAsyncMemoryResource",
            "spills": ["large (2 MiB) from GPU to host"],
            "cpus": sorted(os.sched_getaffinity(0)),
        }
        for device in ("GPU-stand-in-1,GPU-stand-in-3", "GPU-stand-in-3,GPU-stand-in-1")
    ]
