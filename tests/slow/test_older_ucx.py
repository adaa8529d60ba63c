"""tls-ucx's binding on the oldest UCX that it supports. UCX's TCP, on loopback, stands for RDMA."""

import subprocess

from ibstack.host.images.micromamba import find_micromamba
from tests.lab.accounts import REPOSITORY

TO_ITSELF = """
import asyncio
from ibstack.comm import libucp, transports
from ibstack.comm.ucx_worker import UcxWorker, open_worker

async def move():
    sender, receiver = (UcxWorker(open_worker(transports.context()), asyncio.get_running_loop()) for _ in range(2))
    endpoint, sent, received = sender.connect(receiver.address, print), bytes(range(256)) * 2**14, bytearray(2**22)
    await asyncio.gather(sender.send(endpoint, 1, [memoryview(sent)]).wait(), receiver.receive(1, [memoryview(received)]).wait())
    print(received == sent, *{transport for transport, _ in libucp.lanes(endpoint)})

asyncio.run(move())
"""


def test_a_transfer_works_without_a_warning(tmp_path):
    create = [find_micromamba(tmp_path), "create", "--yes", "--quiet", "--prefix", tmp_path / "env"]
    subprocess.run([*create, "--override-channels", "--channel=conda-forge", "python=3.12", "ucx=1.16"], check=True)
    python = [tmp_path / "env/bin/python", "-B", "-c", TO_ITSELF]
    variables = {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "UCX_RCACHE_MAX_UNRELEASED": "0",
        "UCX_RCACHE_MAX_REGIONS": "8",
    }
    assert subprocess.check_output(python, cwd=REPOSITORY, env=variables, text=True, timeout=60) == "True tcp\n"
