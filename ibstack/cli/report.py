"""report."""

from pathlib import Path
from typing import Annotated

import typer

from ibstack.cli.options import JsonFlag, RunArgument
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import InputError

_ROWS_ON_A_SCREEN = 5


def report(
    run: RunArgument = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a run did and cost, and what to ask for next time.

    Example: ibstack report --html report.html
    """
    from ibstack.core.run.history import Sample
    from ibstack.host.report.figures import read_history, report_of
    from ibstack.host.report.text_report import facts, printable, tables
    from ibstack.host.runs.lifecycle import select_and_ask

    if html and not html.suffix:
        raise InputError(f"--html takes the name of a file, and {html} has no ending.", "write --html report.html.")
    directory, answer = select_and_ask(run)
    found = report_of(directory, answer)
    if html:
        from ibstack.host.report.html_report import page

        history = read_history(directory)
        samples = [Sample(*row[: len(Sample._fields)]) for row in history.samples] if history else []  # type: ignore[arg-type]
        html.write_text(page(found, samples), encoding="utf-8")
        print_remark(f"Wrote {html}.")
    if as_json:
        print_json(found)
        return
    parts = [table(facts(found))]
    for _, rows, left_out in tables(found, _ROWS_ON_A_SCREEN):
        parts.append(
            table(rows) + (f"\nAnd {left_out:,} more. --json and --html have longer lists." if left_out else "")
        )
    parts += [f"Advice: {printable(advice.text)}" for advice in found.advice]
    print(*parts, sep="\n\n")
