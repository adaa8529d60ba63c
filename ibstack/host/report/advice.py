"""What to ask for next time, only where the figures carry it. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ibstack.core.run.files import RunRecord, RunState
from ibstack.core.run.history import History
from ibstack.core.units import GIB, MIB, exact_size, format_duration, format_size, plural

_LEAST_SECONDS, _LEAST_SATURATED_SECONDS = 60, 20
_IDLE_BELOW, _SATURATED_FROM = 0.25, 0.4
_SPILLED_SHARE, _UNUSED_BELOW, _SCHEDULER_FULL = 0.1, 0.25, 0.9
_LEAST_BYTES = 256 * MIB


@dataclass(frozen=True)
class Advice:
    text: str
    setting: str


def advise(record: RunRecord, history: History, state: RunState | None, working_seconds: float) -> Iterator[Advice]:
    yield from _on_memory(record, history)
    yield from _on_time(history, working_seconds)
    yield from _on_rdma(record, history, state)
    if slow := history.slow_node:
        evidence = (
            f"Node {slow.node} took {slow.factor:g} times as long as the others over {plural(slow.tasks, 'task')}."
        )
        yield Advice(f"{evidence} Leave it out: --set slurm.options=--exclude={slow.node}.", "slurm.options")


def _round_size(size: float) -> str:
    step = GIB if size > 2 * GIB else 256 * MIB
    return exact_size(math.ceil(size / step) * step)


def _on_memory(record: RunRecord, history: History) -> Iterator[Advice]:
    limit, peak = max(group.memory_per_worker for group in record.groups), history.peak_worker_memory
    more = f"Use smaller chunks, or --memory-per-worker {_round_size(2 * max(limit, peak))}."
    if deaths := sum(death.is_of_memory for death in history.deaths):
        yield Advice(
            f"Memory ran out {plural(deaths, 'time')}, at {format_size(limit)} a worker. {more}", "memory_per_worker"
        )
    elif history.bytes_spilled > max(_SPILLED_SHARE * limit * history.most_workers, _LEAST_BYTES):
        evidence = f"Workers of {format_size(limit)} spilled {format_size(history.bytes_spilled)} to disk."
        yield Advice(f"{evidence} {more}", "memory_per_worker")
    # The default is the CPUs' share of the node, which costs nothing more.
    elif record.spec.memory_per_worker and limit >= 2 * GIB and history.task_count and peak < _UNUSED_BELOW * limit:
        evidence = f"No worker used more than {format_size(peak)} of its {format_size(limit)}."
        yield Advice(
            f"{evidence} Jobs may start sooner with --memory-per-worker {_round_size(max(2 * peak, 512 * MIB))}.",
            "memory_per_worker",
        )
    if (most := history.scheduler_memory) and history.peak_scheduler_memory > _SCHEDULER_FULL * most:
        evidence = f"The scheduler used {format_size(history.peak_scheduler_memory)} of its {format_size(most)}."
        more = _round_size(2 * history.peak_scheduler_memory)
        yield Advice(f"{evidence} Give it --set scheduler.memory={more}.", "scheduler.memory")


def _on_time(history: History, working_seconds: float) -> Iterator[Advice]:
    busy = history.busy_thread_seconds / (history.thread_seconds or 1)
    if history.saturated_seconds >= max(_SATURATED_FROM * working_seconds, _LEAST_SATURATED_SECONDS):
        took = sum(kind.seconds for kind in history.task_kinds) / (history.task_count or 1)
        yield Advice(
            f"The scheduler had no pause for {format_duration(history.saturated_seconds)} of {format_duration(working_seconds)}, "
            f"with {plural(history.task_count, 'task')} of {took * 1000:,.1f} ms each. Use larger chunks, or fewer --workers.",
            "workers",
        )
    elif working_seconds >= _LEAST_SECONDS and history.thread_seconds and busy < _IDLE_BELOW:
        if history.task_count or busy:
            evidence = f"Workers had a task for {busy:.0%} of {format_duration(working_seconds)}."
            yield Advice(
                f"{evidence} Ask for fewer --workers, or follow the load: --adapt 0:{history.most_workers}.", "adapt"
            )
        else:
            evidence = f"Workers had no task in {format_duration(working_seconds)}."
            yield Advice(f"{evidence} `ibstack run` ends with its script; or lower --idle-timeout.", "idle_timeout")


def _on_rdma(record: RunRecord, history: History, state: RunState | None) -> Iterator[Advice]:
    spec, over_tcp, over_rdma = record.spec, history.bytes_moved["tcp"], history.bytes_moved["rdma"]
    # Heartbeats and tasks' messages are meant to go over TCP.
    messages = 1024 * (history.thread_seconds + 2 * history.task_count)
    if over_tcp - messages < max(_LEAST_BYTES, over_rdma):
        return
    evidence = f"{format_size(over_tcp)} went between nodes over TCP, and {format_size(over_rdma)} by RDMA"
    if not spec.uses_ucx:
        yield Advice(f"{evidence}: protocol {spec.protocol} has none. Try --protocol tls-ucx.", "protocol")
    elif spec.rdma == "off" or spec.ucx.infiniband is False:
        yield Advice(f"{evidence}: it was switched off. Try --rdma auto.", "rdma")
    elif without := sorted({node.host for node in state.nodes if not node.rdma_devices} if state else ()):
        why = f"{plural(len(without), 'node')}, such as {without[0]}, had no active port"
        yield Advice(f"{evidence}: {why}. Choose nodes with InfiniBand, and insist with --rdma require.", "rdma")
    else:
        why = "its pieces were small, or its peer had no RDMA"
        yield Advice(f"{evidence}: {why}. Use larger chunks, or --set ucx.threshold=16KiB.", "ucx.threshold")
