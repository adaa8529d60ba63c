"""Results go to stdout and remarks to stderr. Nothing is coloured or redrawn unless it is a terminal."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ibstack.core.records import encode
from ibstack.core.run.reasons import RETIREMENT_IS_STUCK

if TYPE_CHECKING:
    from ibstack.host.runs.status import Status


def print_remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(encode(value), indent=2), flush=True)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _reason(status: Status) -> str:
    words = {"retiring": "workers are handing over their data", "retirement-stuck": RETIREMENT_IS_STUCK}
    return status.reason or words.get(status.reason_code, "")


@contextmanager
def worker_progress() -> Iterator[Callable[[Status], None]]:
    """A progress bar, or in a pipe a line for each change of reason and each further quarter."""
    if not sys.stderr.isatty():
        shown: list[object] = []

        def print_change(status: Status) -> None:
            reason = _reason(status)
            # Slurm's estimate moves with each of its passes, so a reason's times of day do not count.
            stage = [re.sub(r"\d\d:\d\d:\d\d", "", reason), 4 * status.workers // max(status.expected_workers, 1)]
            if stage != shown and reason:
                shown[:] = stage
                print_remark(f"{status.workers}/{status.expected_workers} workers: {reason}")

        yield print_change
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("")
        yield lambda s: progress.update(bar, completed=s.workers, total=s.expected_workers, description=_reason(s))
