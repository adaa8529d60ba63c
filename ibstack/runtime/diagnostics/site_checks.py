"""The client of `ibstack doctor --run`: prints a Finding for each step. Its argument is stock Dask's protocol."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from distributed import Client

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, OK, SKIPPED, WARNING, Check
from ibstack.core.fabric.site_report import CLIENT_STEPS, KILL, PATHS, SHUFFLE, Finding
from ibstack.core.fabric.transfers import PathReport
from ibstack.core.records import encode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.units import MIB, format_size
from ibstack.runtime.client.joining import connect

_SMALL_MESSAGE, _LARGE_MESSAGE = MIB, 32 * MIB
_MOST_BYTES_A_WORKER = 256 * MIB
_LEAST_CHUNKS, _MOST_CHUNKS = 8, 64


def findings(run: RunDirectory, baseline: str) -> Generator[Finding, None, None]:
    with connect(run.path) as client:
        if find_spec("numpy"):
            size, paths = _move_data(client)
            yield Finding(PATHS, [path_check(path) for path in paths])
            yield _compare_with_stock(client, run, baseline, size)
        else:
            yield from (Finding(step, [Check(step, SKIPPED, "the run has no NumPy")]) for step in (PATHS, SHUFFLE))
        yield Finding(KILL, [_kill_a_worker(client)])


def _move_data(client: Client) -> tuple[int, list[PathReport]]:
    """With large messages, unless one would take over a second."""
    from ibstack.runtime.diagnostics.gpu_transfers import verify_gpus
    from ibstack.runtime.diagnostics.transfers import verify_paths

    size, paths = _SMALL_MESSAGE, verify_paths(client, _SMALL_MESSAGE)
    if all(path.ok and path.bytes_per_second > _LARGE_MESSAGE for path in paths):
        size, paths = _LARGE_MESSAGE, verify_paths(client, _LARGE_MESSAGE)
    return size, paths + verify_gpus(client, size)


def path_check(path: PathReport) -> Check:
    name, speed = f"RDMA, {path.path}", f"{format_size(path.bytes_per_second)}/s"
    lanes = ", ".join(f"{lane.transport}/{lane.device}" for lane in path.transports) or "TCP"
    detail = f"{path.source} to {path.target}: {speed} over {lanes}"
    if not path.ok:
        no_rdma = path.obstacle or "the port's counters or UCX show no RDMA"
        problem = no_rdma if path.intact else "the data came back changed"
        return Check(name, FAILED, f"{detail}, and {problem}", "look for UCX's warnings with `ibstack logs --errors`.")
    if path.rdma_used:
        return Check(name, OK, detail)
    return Check(
        name, SKIPPED, f"{detail}, as {'they share a node' if path.source == path.target else 'an end has no RDMA'}"
    )


def _compare_with_stock(client: Client, run: RunDirectory, baseline: str, message_size: int) -> Finding:
    from ibstack.runtime.diagnostics.shuffle_timing import sized_for
    from ibstack.runtime.diagnostics.stock_dask import stock_client

    spec, workers = run.record.spec, len(client.nthreads())
    most_bytes = workers * min(
        run.record.groups[0].memory_per_worker // 16 or _MOST_BYTES_A_WORKER, _MOST_BYTES_A_WORKER
    )
    with stock_client(client, run, baseline) as stock:
        shuffle = sized_for(stock, min(max(2 * workers, _LEAST_CHUNKS), _MOST_CHUNKS), most_bytes)
        stock_seconds, stock_speed = shuffle.best_seconds(stock), _transfer_speed(stock, message_size)

    checks, ratios = [], {}
    shards = f"{shuffle.chunks} x {shuffle.chunks} shards of {format_size(shuffle.shard_bytes)}"
    kinds = {"node": ("shuffle", "shuffle"), "dask": ("Dask's own shuffle", "dask_shuffle")}
    if (in_force := client.run_on_scheduler(_shuffle_in_force)) != spec.shuffle:
        hint = f"the notes of `ibstack status {run.name}`, or its logs, say why."
        checks.append(Check(SHUFFLE, WARNING, "the run cannot use ibstack's shuffle, and uses Dask's own", hint))
    for kind in dict.fromkeys([in_force, "dask"]):
        name, key = kinds[kind]
        before = client.run_on_scheduler(_use_shuffle, kind)
        seconds = shuffle.best_seconds(client)
        if client.run_on_scheduler(_use_shuffle, kind) == before:
            raise IbstackError(f"the run did not use the {kind} shuffle.", "see the notes of `ibstack status`.")
        ratios[key] = round(stock_seconds / seconds, 2)
        detail = (
            f"{shards} in {seconds:.2f} s on {spec.protocol}: {ratios[key]} times as fast as stock Dask on {baseline}"
        )
        checks.append(Check(name, OK, detail))

    speed = _transfer_speed(client, message_size)
    ratios["transfer"] = round(speed / stock_speed, 2)
    detail = (
        f"{format_size(message_size)} between workers at {format_size(speed)}/s: "
        f"{ratios['transfer']} times as fast as stock Dask"
    )
    return Finding(SHUFFLE, [*checks, Check("transfer", OK, detail)], ratios)


def _shuffle_in_force(dask_scheduler: Any) -> str:
    return str(dask_scheduler.shuffle_in_force())


def _use_shuffle(kind: str, dask_scheduler: Any) -> int:
    """Gives how many of that kind have started so far."""
    dask_scheduler.use_shuffle(kind)
    return int(dask_scheduler.shuffles_started[kind])


def _transfer_speed(client: Client, size: int) -> int:
    from ibstack.runtime.diagnostics.transfers import trips_between

    hosts = client.run(os.getenv, "IBSTACK_HOST")
    first, *others = sorted(hosts)
    second = min(others, key=lambda address: hosts[address] == hosts[first])
    return trips_between(client, first, second, size, []).bytes_per_second


def _die_soon() -> None:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()


def _kill_a_worker(client: Client) -> Check:
    """The host ends this client if the worker stays away."""
    before = set(client.nthreads())
    held = client.submit(sum, range(1000))
    held.result()
    (victim,) = client.who_has(held)[held.key]
    start = time.monotonic()
    client.run(_die_soon, workers=[victim])
    while victim in (now := client.nthreads()) or len(now) < len(before):
        time.sleep(0.2)
    seconds = time.monotonic() - start
    if client.submit(abs, held).result() != sum(range(1000)):
        raise IbstackError("what a killed worker held came back changed.", "report this, with the file from --bundle.")
    return Check(KILL, OK, f"a killed worker was back in {seconds:.1f} s, and what it held was computed again")


def main(run: str, scratch: str, baseline: str) -> None:
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # UCX logs there
    steps = findings(RunDirectory(Path(run)), baseline)
    for step in CLIENT_STEPS:
        try:
            finding = next(steps)
        except IbstackError as error:
            finding = Finding(step, [Check(step, FAILED, error.message, error.hint)])
        except Exception as error:
            traceback.print_exc()
            hint = "`ibstack logs --errors` may say more."
            finding = Finding(step, [Check(step, FAILED, f"{type(error).__name__}: {error}", hint)])
        print(json.dumps(encode(finding)), file=output, flush=True)
        if any(check.status == FAILED for check in finding.checks):
            break
    steps.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
