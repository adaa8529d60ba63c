"""A report in words, for the terminal and the page alike."""

import time
from typing import NamedTuple

from ibstack.core.run.history import Death
from ibstack.core.units import format_duration, format_hours, format_size, plural
from ibstack.host.report.figures import PoolReport, Report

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


def _cost(report: Report | PoolReport) -> str:
    if report.core_seconds_held is None or report.core_seconds_used is None:
        return ""
    share = f" ({report.core_seconds_used / report.core_seconds_held:.0%})" if report.core_seconds_held else ""
    gpus = f"; {format_hours(report.gpu_seconds_held)} GPU-hours held" if report.gpu_seconds_held else ""
    return f"{format_hours(report.core_seconds_held)} core-hours held, {format_hours(report.core_seconds_used)} used{share}{gpus}"


def _peak(whose: str, peak: int | None, limit: int | None) -> str:
    return f"{whose} {format_size(peak)}" + (f" of {format_size(limit)}" if limit else "") if peak else ""


def _fullest_worker(whose: str, report: Report) -> str:
    """Against its own pool's limit."""
    if len(report.pools or ()) < 2:
        return _peak(whose.format(""), report.peak_worker_memory, report.worker_memory_limit)
    pool = max(report.pools or (), key=lambda pool: (pool.peak_worker_memory or 0) / pool.worker_memory_limit)
    return _peak(whose.format(f" of pool {pool.name}"), pool.peak_worker_memory, pool.worker_memory_limit)


def _clock(report: Report, moment: float) -> str:
    return time.strftime("%T" if report.seconds < 86400 else "%F %T", time.localtime(moment))


def _tasks(report: Report) -> str:
    if report.finished_task_count is None:
        return ""
    counts = {
        "finished": report.finished_task_count,
        "failed": report.failed_task_count,
        "unfinished": report.unfinished_task_count,
    }
    if not any(counts.values()):
        return "none ran"
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "finished")


def _known_until(report: Report) -> str:
    if report.is_complete is not False or report.known_until is None:
        return ""
    why = (
        "the scheduler was ended before it could record more"
        if report.state in ("stopped", "failed")
        else "the run goes on"
    )
    return f"{_clock(report, report.known_until)}: {why}"


def _attempt(report: Report) -> str:
    if report.attempt == 1:
        return ""
    return f"{report.attempt}. The earlier ones have their own reports and costs, and `ibstack status --all` lists them"


def _blamed(death: Death) -> str:
    task = printable(death.call or death.task or "-")
    return f"{task}, or one of {death.other_tasks:,} more" if death.other_tasks else task


def facts(report: Report) -> list[tuple[str, str]]:
    stages = {"queued": report.queued_seconds, "starting": report.starting_seconds, "working": report.working_seconds}
    times = ", ".join(f"{format_duration(took)} {stage}" for stage, took in stages.items() if took is not None)
    worker = _fullest_worker("a worker{}", report)
    no_cost = "not recorded" if report.working_seconds is None else "not recorded: its image is of an older ibstack"
    scheduler = _peak("the scheduler", report.peak_scheduler_memory, report.scheduler_memory_limit)
    more, slow = len(report.jobs) - _JOBS_SHOWN, report.slow_node
    known = {
        "Run": f"{report.name}, submitted {time.strftime('%F %R', time.localtime(report.created))}",
        "Attempt": _attempt(report),
        "ibstack": report.version,
        "State": printable(": ".join(filter(None, [report.state, report.reason]))),
        "Time": f"{format_duration(report.seconds)}: {times}",
        "Cluster": report.cluster,
        "Jobs": ", ".join(report.jobs[:_JOBS_SHOWN]) + (f" and {more:,} more" if more > 0 else ""),
        "Known until": _known_until(report),
        "Tasks": _tasks(report),
        "Cost": _cost(report) or no_cost,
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
            _clock(report, death.time),
            death.node or "-",
            _blamed(death),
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
    pools = [
        (
            pool.name,
            f"{pool.workers:,}",
            _cost(pool),
            f"{format_size(pool.peak_worker_memory or 0)} of {format_size(pool.worker_memory_limit)}",
            format_size(pool.bytes_spilled),
            f"{pool.death_count:,}",
        )
        for pool in (report.pools or ())
    ]
    failed = [(printable(task.call), printable(task.error)) for task in report.failed_tasks or ()][:most_rows]
    found = [
        Table(
            "Pools", [("POOL", "WORKERS", "COST", "PEAK MEMORY", "SPILLED", "DEATHS"), *(pools if pools[1:] else ())], 0
        ),
        Table("Failed tasks", [("FAILED TASK", "ERROR"), *failed], (report.failed_task_count or 0) - len(failed)),
        Table("Deaths", [("DIED AT", "NODE", "TASK", "CAUSE"), *deaths], (report.death_count or 0) - len(deaths)),
        Table("The costliest tasks", [("KIND OF TASK", "COUNT", "TIME"), *kinds], 0),
    ]
    return [table for table in found if table.rows[1:]]


def summary(report: Report) -> str:
    """Two lines."""
    cost = _cost(report)
    run = f"Run {report.name}" if report.attempt == 1 else f"Attempt {report.attempt} of run {report.name}"
    first = f"{run} {report.state} after {format_duration(report.seconds)}" + (f": {cost}" if cost else "")
    of_memory = ", out of memory" if any(death.is_of_memory for death in report.deaths or ()) else ""
    remarks = [
        _fullest_worker("A worker{} peaked at", report),
        plural(report.death_count, "death") + of_memory if report.death_count else "",
        plural(report.failed_task_count, "failed task") if report.failed_task_count else "",
    ]
    second = "; ".join(filter(None, remarks))
    return f"{first}.\n{second + '. ' if second else ''}`ibstack report {report.name}` has {'advice' if report.advice else 'more'}."
