"""GPU memory on tls-ucx: the real CuPy, serialisers and UCX's CUDA transports, on a stand-in driver. No GPU takes part."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab import gpus
from tests.lab.accounts import REPOSITORY

WITHOUT_RDMA, WITH_A_NETWORK = "sm,self,cuda", "tcp,cuda"


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    stand_ins = gpus.make_stand_ins(tmp_path_factory.mktemp("no-gpu"))

    def run(*scenario, **variables):
        ucx = {"UCX_TLS": WITHOUT_RDMA, "UCX_NET_DEVICES": "lo", "UCX_MEMTYPE_CACHE": "n"}
        env = os.environ | stand_ins | {"CUDA_VISIBLE_DEVICES": "0"} | ucx | variables
        command = [sys.executable, "-m", "tests.comm.gpu_peers", *scenario]
        return json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=env, timeout=120).splitlines()[-1])

    return run


@pytest.mark.parametrize("transports", [WITHOUT_RDMA, WITH_A_NETWORK])
def test_within_a_node_arrays_go_by_cuda_ipc(play, transports):
    assert play("mixed_message", UCX_TLS=transports) == {"intact": True, "through host": False, "by IPC": True}


def test_with_gpudirect_ucx_gets_them_for_the_network(play):
    """UCX's TCP stands for RDMA, and has to copy them itself."""
    seen = play("mixed_message", UCX_TLS="tcp,cuda_copy", STAND_IN_GPUDIRECT="1")
    assert seen == {"intact": True, "through host": False, "by IPC": False}


@pytest.mark.parametrize("peer", ["host", "scheduler"])
def test_to_a_peer_that_takes_no_gpu_memory_they_go_through_the_host(play, peer):
    assert play("mixed_message", peer) == {"intact": True, "through host": True, "by IPC": False}


def test_a_send_waits_for_every_stream_and_keeps_its_buffer(play):
    assert play("busy_stream_and_reused_memory") == [True] * 3


@pytest.mark.slow
def test_a_killed_peer_is_an_error_and_harms_no_other_connection(play):
    assert play("killed_peers") == [True, True, True, 0]


@pytest.mark.slow
def test_after_a_link_has_failed_the_host_takes_over(play):
    assert play("refused_link") is True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"UCX_MODULES": "^cuda"}, "a trial transfer failed: UCX has no working CUDA module"),
        ({"UCX_TLS": "sm"}, "UCX_TLS has no CUDA transport"),
        ({"UCX_TLS": "tcp,cuda_copy"}, "there is neither GPUDirect RDMA nor CUDA IPC"),
    ],
)
def test_the_trial_says_why_a_process_keeps_to_host_memory(play, variables, reason):
    assert play("trial", **variables).startswith(reason)
