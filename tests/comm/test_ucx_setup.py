"""What tls-ucx tells UCX, and what UCX then does to the process."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ibstack.comm import transports
from tests.lab.accounts import REPOSITORY

STARTS_UCX = "import os, signal; from ibstack.comm import transports; transports.context()\n"


def python(code):
    hears_hangups = ["env", "--default-signal=HUP", sys.executable, "-c", STARTS_UCX + code]
    return subprocess.run(hears_hangups, cwd=REPOSITORY, env=os.environ, capture_output=True, text=True, check=False)


def test_a_process_that_has_used_ucx_ends_on_sighup(network):
    assert python("os.kill(os.getpid(), signal.SIGHUP)").returncode == -signal.SIGHUP


def test_ucx_does_not_load_the_module_that_lifts_yamas_limit(network):
    loaded = python("print(open('/proc/self/maps').read())").stdout
    assert "libuct.so" in loaded and "libuct_cma" not in loaded


def nvml_with_window(size):
    """No GPU is here, so this stands in for the driver's answers."""
    return SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(total=80 * 2**30),
        nvmlDeviceGetBAR1MemoryInfo=lambda _: SimpleNamespace(bar1Total=size),
    )


@pytest.mark.parametrize(
    ("reach", "window", "variables", "cache", "ratio"),
    [
        (["GPUDirect"], 128 * 2**30, {}, "try", "1.0"),
        (["GPUDirect"], 2**28, {}, "try", None),
        (["GPUDirect"], 128 * 2**30, {"UCX_RCACHE_ENABLE": "n"}, None, None),
        ([], 128 * 2**30, {}, "n", None),
    ],
)
def test_an_rmm_pool_is_registered_whole_only_where_the_adapter_reaches_it(
    network, monkeypatch, reach, window, variables, cache, ratio
):
    monkeypatch.setitem(sys.modules, "pynvml", nvml_with_window(window))
    monkeypatch.setattr(transports, "reach_of_gpu_memory", lambda _: reach)
    monkeypatch.setattr(transports, "_contexts", {})
    monkeypatch.setattr(transports, "_create_context", dict)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = transports.context(gpu=True)
    assert (settings.get("RCACHE_ENABLE"), settings.get("CUDA_COPY_MAX_REG_RATIO")) == (cache, ratio)
    assert settings["CUDA_IPC_CACHE_MAX_REGIONS"] == "16"
