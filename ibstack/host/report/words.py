"""A report in words, for the terminal and the page alike."""

import time
from typing import NamedTuple

from ibstack.core.units import format_duration, format_hours, format_size, plural
from ibstack.host.report.figures import Report

TRANSPORT_WORDS = {"rdma": "by RDMA", "within_nodes": "within nodes", "tcp": "over TCP"}
_JOBS_SHOWN = 8


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    """The first holds the headings."""
    left_out: int


def printable(text: str) -> str:
    """A task's name could hold a terminal's escape codes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _cost(report: Report) -> str:
    if report.core_seconds_held is None or report.core_seconds_used is None:
        return ""
    share = f" ({report.core_seconds_used / report.core_seconds_held:.0%})" if report.core_seconds_held else ""
    gpus = f"; {format_hours(report.gpu_seconds_held)} GPU-hours held" if report.gpu_seconds_held else ""
    return f"{format_hours(report.core_seconds_held)} core-hours held, {format_hours(report.core_seconds_used)} used{share}{gpus}"


def _peak(whose: str, peak: int | None, limit: int | None) -> str:
    return f"{whose} {format_size(peak)}" + (f" of {format_size(limit)}" if limit else "") if peak else ""


def facts(report: Report) -> list[tuple[str, str]]:
    stages = {"queued": report.queued_seconds, "starting": report.starting_seconds, "working": report.working_seconds}
    times = ", ".join(f"{format_duration(took)} {stage}" for stage, took in stages.items() if took is not None)
    worker = _peak("a worker", report.peak_worker_memory, report.worker_memory_limit)
    scheduler = _peak("the scheduler", report.peak_scheduler_memory, report.scheduler_memory_limit)
    more, slow = len(report.jobs) - _JOBS_SHOWN, report.slow_node
    known = {
        "Run": f"{report.name}, submitted {time.strftime('%F %R', time.localtime(report.created))}",
        "ibstack": report.version,
        "State": printable(": ".join(filter(None, [report.state, report.reason]))),
        "Time": f"{format_duration(report.seconds)}: {times}",
        "Cluster": report.cluster,
        "Jobs": ", ".join(report.jobs[:_JOBS_SHOWN]) + (f" and {more:,} more" if more > 0 else ""),
        "Cost": _cost(report)
        or "not recorded" + ": its image is of an older ibstack" * (report.working_seconds is not None),
        "Peak memory": "; ".join(filter(None, [worker, scheduler])),
        "Spilled": format_size(report.bytes_spilled) if report.bytes_spilled is not None else "",
        "Moved": ", ".join(
            f"{format_size(n)} {TRANSPORT_WORDS.get(by, by)}" for by, n in (report.bytes_moved or {}).items()
        ),
        "Deaths": "none" if report.death_count == 0 else "",
        "Slow node": f"{slow.node}, {slow.factor:g} times as slow as the others" if slow else "",
    }
    return [(name, value) for name, value in known.items() if value]


def tables(report: Report, most_rows: int) -> list[Table]:
    deaths = [
        (
            time.strftime("%T" if report.seconds < 86400 else "%F %T", time.localtime(death.time)),
            death.node or "-",
            printable(death.task or "-"),
            printable(f"worker {death.worker} {death.cause}" if death.worker else death.cause),
        )
        for death in (report.deaths or ())
    ][:most_rows]
    kinds = [
        (
            printable(kind.name),
            f"{kind.count:,}",
            format_duration(kind.seconds) if kind.seconds >= 10 else f"{kind.seconds:.2f}s",
        )
        for kind in (report.task_kinds or ())
    ][:most_rows]
    found = [
        Table("Deaths", [("DIED AT", "NODE", "TASK", "CAUSE"), *deaths], (report.death_count or 0) - len(deaths)),
        Table("The costliest tasks", [("KIND OF TASK", "COUNT", "TIME"), *kinds], 0),
    ]
    return [table for table in found if table.rows[1:]]


def summary(report: Report) -> str:
    """Two lines."""
    cost = _cost(report)
    first = f"Run {report.name} {report.state} after {format_duration(report.seconds)}" + f": {cost}" * bool(cost)
    peak = _peak("A worker peaked at", report.peak_worker_memory, report.worker_memory_limit)
    of_memory = ", out of memory" * any(death.is_of_memory for death in report.deaths or ())
    remarks = [peak, plural(report.death_count, "death") + of_memory if report.death_count else ""]
    second = "; ".join(filter(None, remarks))
    return f"{first}.\n{second + '. ' if second else ''}`ibstack report {report.name}` has {'advice' if report.advice else 'more'}."
