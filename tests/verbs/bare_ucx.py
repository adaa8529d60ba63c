"""bare_ucx.py CASE...: two processes with a UCX worker each, and no Dask. Prints what each end of each case saw.

It runs on UCX's TCP here, and on verbs in the guest, where importing Dask would take half a minute.
"""

import asyncio
import json
import mmap
import multiprocessing
import multiprocessing.connection
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ibstack.comm import libucp, peer_memory, transports
from ibstack.comm.ucx_worker import UcxWorker, open_worker
from ibstack.core.fabric.ports import discover_ports
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.settings.spec import Spec

MIB = 2**20


def pinned_mib():
    return int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def outcome(transfer, seconds=60):
    await asyncio.wait([transfer.done], timeout=seconds)
    return str(transfer.done.result() or "done") if transfer.done.done() else "waits"


class End:
    def __init__(self, pipe, is_sender):
        self.pipe, self.is_sender = pipe, is_sender

    async def meet(self, word=None):
        self.pipe.send(word)
        while not self.pipe.poll():
            await asyncio.sleep(0.002)
        return self.pipe.recv()

    async def start(self):
        self.worker = UcxWorker(open_worker(transports.context()), asyncio.get_running_loop())
        self.peer = await self.meet(self.worker.address)

    def connect(self):
        self.endpoint = self.worker.connect(self.peer, lambda: None)

    def move(self, buffer, tag=1):
        views = [memoryview(buffer)]
        return self.worker.send(self.endpoint, tag, views) if self.is_sender else self.worker.receive(tag, views)

    async def start_connected(self):
        await self.start()
        self.connect()
        assert await outcome(self.move(bytearray(MIB))) == "done"
        await self.meet()


async def pinned(end):
    """MiB more than before: while 16 MiB wait to be fetched, once they have been, and once they are freed."""
    await end.start_connected()
    before, buffer = pinned_mib(), mmap.mmap(-1, 16 * MIB, flags=mmap.MAP_PRIVATE)
    transfer = end.move(buffer) if end.is_sender else None
    await end.meet()
    waiting = pinned_mib()
    await end.meet()
    assert await outcome(transfer or end.move(buffer)) == "done"
    moved = pinned_mib()
    del buffer, transfer
    mmap.mmap(-1, MIB).close()  # UCX's cache looks at what was freed only when more is.
    await asyncio.sleep(0.5)
    return [round(now - before) for now in (waiting, moved, pinned_mib())]


async def pinned_with_cache(end):
    os.environ["UCX_RCACHE_ENABLE"] = "y"
    return await pinned(end)


async def pinned_by_a_failed_send(end):
    await end.start_connected()
    if not end.is_sender:
        return await end.meet()
    before, transfer = pinned_mib(), end.move(bytearray(16 * MIB))
    await asyncio.sleep(0.2)
    waiting = pinned_mib()
    end.worker.disconnect(end.endpoint)
    await outcome(transfer)
    await asyncio.sleep(0.2)
    await end.meet()
    return [round(waiting - before), transfer.failed, round(pinned_mib() - before)]


async def mapped_for_reading(end):
    await end.start_connected()
    data = random.Random(0).randbytes(MIB)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        buffer = mmap.mmap(file.fileno(), MIB, prot=mmap.PROT_READ) if end.is_sender else bytearray(MIB)
    return [await outcome(end.move(buffer), 10), buffer[:] == data]


async def before_and_after_scale(end):
    await end.start_connected()
    return sorted({transport for transport, _ in libucp.lanes(end.endpoint)})


async def unpaired_endpoints(end):
    """Each end makes its endpoint or not, and closes it at some moment. Gives how a last, proper transfer went."""
    dice = random.Random(end.is_sender)
    await end.start()
    for tag in range(2, 62):
        transfers, has_endpoint = [], end.is_sender or dice.random() < 0.7
        steps = ["move", "move", "close" if has_endpoint else "wait"]
        dice.shuffle(steps)
        await asyncio.sleep(dice.choice([0, 0.01]))
        try:
            if has_endpoint:
                end.connect()
        except libucp.UcxError:  # The other end has gone already.
            steps = []
        for step in steps:
            await asyncio.sleep(dice.choice([0, 0, 0.002, 0.02]))
            if step == "close":
                end.worker.disconnect(end.endpoint)
                has_endpoint = False
            elif step == "move" and (has_endpoint or not end.is_sender):
                transfers.append(
                    end.move(bytearray(dice.choice([8, 2**17])) if end.is_sender else bytearray(2**17), tag)
                )
        if tag % 10 == end.is_sender:  # One end goes altogether, and the other does not know it yet.
            end.worker.close()
        await asyncio.sleep(0.02)
        await end.meet()
        for transfer in [] if end.is_sender else transfers:
            end.worker.cancel(transfer)
        if tag % 10 < 2:
            end.worker.close()
            await end.start()
    end.worker.close()
    await end.start_connected()
    return "lived"


async def unpaired_endpoints_with_cache(end):
    os.environ["UCX_RCACHE_ENABLE"] = "y"
    return await unpaired_endpoints(end)


async def readers(end):
    """Whether the other end, and a process of this account that is no descendant of their parent, can read this one."""
    peer_memory.let_descendants_read(os.getppid())
    await end.start_connected()
    sibling_reads = await end.meet(peer_memory.can_read(await end.meet(os.getpid())))
    # setsid ends at once, so its child is an orphan by the time that it asks.
    code = f"from ibstack.comm.peer_memory import can_read; print(can_read({os.getpid()}))"
    stranger = subprocess.check_output(["setsid", "--fork", sys.executable, "-c", code], text=True)
    return [sibling_reads, stranger.strip() == "True"]


def run_end(case, pipe, results, is_sender):
    if ports := discover_ports():  # The sender joined a run of 8 workers, and the receiver after `scale 2000`.
        os.environ.update(UcxPolicy.resolve(Spec(workers=8 if is_sender else 2000), ports).variables(""))

    async def main():
        end = End(pipe, is_sender)
        results.send(await globals()[case](end))
        await end.meet()
        end.worker.close()

    os.dup2(2, 1)  # UCX logs there.
    asyncio.run(main())


def run_case(case):
    """What the sender and the receiver gave, or how they ended."""
    forking, ends = multiprocessing.get_context("fork"), []
    for pipe, is_sender in zip(forking.Pipe(), (True, False), strict=True):
        results, theirs = forking.Pipe(duplex=False)
        ends.append((forking.Process(target=run_end, args=(case, pipe, theirs, is_sender)), results))
        ends[-1][0].start()
    multiprocessing.connection.wait([process.sentinel for process, _ in ends], 120)
    for process, _ in ends:
        process.join(10)
        process.kill()
    return [results.recv() if process.exitcode == 0 else f"exit status {process.exitcode}" for process, results in ends]


if __name__ == "__main__":
    print(json.dumps({case: run_case(case) for case in sys.argv[1:]}))
