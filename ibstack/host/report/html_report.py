"""A report as one HTML page that loads nothing and runs no script."""

import io
from collections.abc import Sequence
from html import escape
from itertools import pairwise

from matplotlib import rc_context
from matplotlib.figure import Figure

from ibstack.core.run.history import TRANSPORTS, Sample
from ibstack.core.units import GIB, MIB
from ibstack.host.report.figures import Report
from ibstack.host.report.text_report import TRANSPORT_WORDS, facts, printable, tables

_MOST_ROWS = 500
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 58rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 1.4rem 0 .4rem }
table { border-collapse: collapse } svg { width: 100%; height: auto }
th, td { text-align: left; vertical-align: top; padding: .15rem 1.2rem .15rem 0 } td { overflow-wrap: break-word }
th { color: #666; font-weight: 600; white-space: nowrap }
.advice { border-left: 4px solid #d98200; background: #fff6e8; padding: .5rem .8rem }
</style>"""


def page(report: Report, samples: Sequence[Sample]) -> str:
    parts = [_HEAD, f"<title>Run {escape(report.name)}</title><h1>Run {escape(report.name)}</h1><table>"]
    parts += [f"<tr><th>{name}</th><td>{escape(value)}</td></tr>" for name, value in facts(report)]
    parts += ["</table>", *(f'<p class="advice">{escape(printable(advice.text))}</p>' for advice in report.advice)]
    parts += [_plots(report, samples)] if len(samples) > 1 else []
    for title, (headings, *rows), left_out in tables(report, _MOST_ROWS):
        parts += [f"<h2>{title}</h2><table>", _row("th", [heading.capitalize() for heading in headings])]
        parts += [*(_row("td", row) for row in rows), "</table>"]
        if left_out:
            parts.append(f"<p>And {left_out:,} more.</p>")
    return "\n".join([*parts, "</html>\n"])


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _plots(report: Report, samples: Sequence[Sample]) -> str:
    """No text of the user's goes into them."""
    unit, length = (
        ("Hours", 3600) if report.seconds > 4 * 3600 else ("Minutes", 60) if report.seconds > 300 else ("Seconds", 1)
    )
    times = [(sample.time - report.created) / length for sample in samples]

    def rates(field: str, scale: int = 1) -> list[float]:
        steps = [
            (getattr(b, field) - getattr(a, field)) / max(b.time - a.time, 1) / scale for a, b in pairwise(samples)
        ]
        return [0, *steps]

    titles = ["Workers", "CPUs in use", "All workers' memory, GiB", "Traffic, MiB/s"]
    if samples[0].fullest is not None:
        titles.insert(3, "The fullest worker's memory, % of its limit")
    figure = Figure(figsize=(9, 1.65 * len(titles)), layout="constrained")
    workers, cpu, memory, *others, traffic = axes = figure.subplots(len(titles), sharex=True)
    for fullest in others:
        fullest.step(times, [100 * (sample.fullest or 0) for sample in samples], label="used")
        fullest.axhline(100, linestyle="--", color="grey", label="limit")
    workers.step(times, [sample.workers for sample in samples], where="post")
    workers.yaxis.get_major_locator().set_params(integer=True)
    cpu.step(times, rates("cpu_seconds"))
    memory.plot(times, [sample.memory / GIB for sample in samples], label="used")
    limits = [(sample.memory_limit or sample.workers * report.worker_memory_limit) / GIB for sample in samples]
    memory.step(times, limits, "--", where="post", color="grey", label="limit")
    for transport in TRANSPORTS:
        traffic.step(times, rates(transport, MIB), label=TRANSPORT_WORDS[transport])
    for plot, title in zip(axes, titles, strict=True):
        for number, death in enumerate(report.deaths or ()):
            label = "a death" if plot is workers and not number else None
            plot.axvline((death.time - report.created) / length, color="crimson", linewidth=0.8, alpha=0.7, label=label)
        plot.set_title(title, loc="left", fontsize=10)
        plot.set_ylim(0, plot.get_ylim()[1] * 1.05)
        plot.set_xlim(left=0)
        plot.spines[["top", "right"]].set_visible(False)
        if plot.get_legend_handles_labels()[0]:
            plot.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=3, frameon=False, fontsize=9, borderpad=0)
    traffic.set_xlabel(f"{unit} since submission")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            picture := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return picture.getvalue()[picture.getvalue().index("<svg") :]
