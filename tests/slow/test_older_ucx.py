"""tls-ucx's binding on the oldest UCX that it supports, and on the first that names its settings as today's does."""

import subprocess

import pytest

from ibstack.host.images.micromamba import find_micromamba
from tests.lab.accounts import REPOSITORY

BOTH_WAYS_WITHIN_A_NODE = """
import asyncio
from ibstack.comm import libucp, media
from ibstack.comm.ucx_worker import UcxWorker

async def move(way):
    sender, receiver = (UcxWorker(media.context(way), asyncio.get_running_loop()) for _ in range(2))
    endpoint, sent, received = sender.connect(receiver.address, print), bytes(range(256)) * 2**14, bytearray(2**22)
    await asyncio.gather(sender.send(endpoint, 1, [memoryview(sent)]).wait(), receiver.receive(1, [memoryview(received)]).wait())
    print(received == sent, *(transport for transport, _ in libucp.lanes(endpoint)))

for way in (media.Medium.SAME_CONTAINER, media.Medium.SAME_NODE):
    asyncio.run(move(way))
"""


@pytest.mark.parametrize("version", ["1.16", "1.17"])
def test_shared_memory_works_without_a_warning(tmp_path, version):
    create = [find_micromamba(tmp_path), "create", "--yes", "--quiet", "--prefix", tmp_path / "env"]
    subprocess.run(
        [*create, "--override-channels", "--channel=conda-forge", "python=3.12", f"ucx={version}"], check=True
    )
    python = [tmp_path / "env/bin/python", "-B", "-c", BOTH_WAYS_WITHIN_A_NODE]
    assert subprocess.check_output(python, cwd=REPOSITORY, text=True, timeout=60) == "True posix cma\nTrue sysv\n"
