"""doctor and verify."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.options import RUN_KEYS, JsonFlag, RunArgument, takes_settings
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import IbstackError, InputError
from ibstack.core.fabric.site_report import SiteReport
from ibstack.core.fabric.transfers import PathReport
from ibstack.core.records import decode, encode
from ibstack.core.settings import value_types
from ibstack.core.units import format_size

if TYPE_CHECKING:
    from ibstack.core.fabric.node_report import NodeReport
    from ibstack.host.settings.layers import Settings


@takes_settings(*RUN_KEYS)
def doctor(
    settings: Settings,
    job: Annotated[bool, typer.Option("--job", help="Check a compute node, through a short job.")] = False,
    run: Annotated[
        bool, typer.Option("--run", help="Prove the site with a run on two nodes, of about five minutes.")
    ] = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="tls|tcp", help="With --run: the protocol of the stock Dask to compare with. Default: tls."
        ),
    ] = None,
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="Read this copy of a node's /sys.")] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save this site's facts for a bug report.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check Slurm, the image, and that RDMA works from inside it.

    Example: ibstack doctor --run --partition compute
    """
    from ibstack.core.fabric.checks import FAILED
    from ibstack.host.doctor import node as examiner
    from ibstack.host.doctor.run import prove_site

    if run and (job or sysfs):
        raise InputError(f"--run and {'--job' if job else '--sysfs'} are separate checks.", "give one of them.")
    if baseline and not run:
        raise InputError("--baseline is for --run.", "add --run, or leave it out.")
    if bundle and (bundle.is_dir() or not os.access(bundle if bundle.exists() else bundle.parent, os.W_OK)):
        raise InputError(f"cannot write {bundle}.", "give --bundle a file in a folder of yours.")
    if sysfs and job:
        raise InputError("--sysfs and --job contradict each other.", "a job reads its own node's /sys.")
    if sysfs and not sysfs.is_dir():
        raise InputError(
            f"{sysfs} is not a folder.", "give the folder that stands for /sys, with class/infiniband in it."
        )
    report: NodeReport | SiteReport
    if run:
        report = prove_site(settings.spec, baseline or "tls", print_remark)
    elif sysfs and sysfs.resolve() != Path("/sys"):
        report = examiner.examine_sysfs(settings.spec, sysfs)
    else:
        report = examiner.examine_in_job(settings.spec, print_remark) if job else examiner.examine_here(settings.spec)
    if as_json:
        print_json(report)
    else:
        rows = [("ok", "node", report.host)] if report.host and not (sysfs or run) else []
        for check in report.checks:
            rows.append((check.status, check.name, check.detail))
            if check.hint:
                rows.append(("", "", f"Hint: {check.hint}"))
        print(table(rows))
    if bundle:
        from ibstack.host.slurm.bundle import gather_bundle

        facts = gather_bundle(settings.spec, report.checks)
        if isinstance(report, SiteReport):
            facts = replace(facts, baseline=report.baseline, ratios=report.ratios)
        bundle.write_text(json.dumps(encode(facts), indent=1) + "\n")
        print_remark(f"Wrote {bundle}. It is plain text, and names your own accounts and the site's nodes.")
    raise typer.Exit(any(check.status == FAILED for check in report.checks))


def verify(
    run: RunArgument = None,
    size: Annotated[str, typer.Option(metavar="SIZE", help="How much to send in one message.")] = "32MiB",
    as_json: JsonFlag = False,
) -> None:
    """Move data along each path of a live run, and show what carried it.

    Example: ibstack verify --size 256MiB
    """
    from ibstack.host.container.roles import role_command, role_variables
    from ibstack.host.runs.lifecycle import select_run

    byte_count, directory = value_types.size(2**20).read(value_types.Text(size)), select_run(run)
    directory.raise_if_ended()
    command = role_command(directory, "diagnostics.verify", str(byte_count))
    answer = subprocess.run(command, env=role_variables(), stdout=subprocess.PIPE, text=True, check=False)
    results = [line for line in answer.stdout.splitlines() if line.startswith("[{")]
    for line in answer.stdout.splitlines():
        if line not in results:
            print_remark(line)
    if not results:
        raise typer.Exit(1)
    paths, protocol = [decode(PathReport, path) for path in json.loads(results[0])], directory.record.spec.protocol
    failed = [path for path in paths if not path.ok]
    if as_json:
        print_json({"run": directory.name, "protocol": protocol, "size": byte_count, "ok": not failed, "paths": paths})
    else:
        headings = ("PATH", "NODES", "TRANSPORT", "BANDWIDTH", "PORT PACKETS", "RDMA")
        print(table([headings, *(_row(path, protocol) for path in paths)]))
    if failed:
        problem = "RDMA was expected and not used" if failed[0].intact else "the data came back changed"
        raise IbstackError(
            f"{problem}: {', '.join(path.path for path in failed)}.",
            "look for UCX's warnings with `ibstack logs --errors`, and check ucx.threshold and ucx.env.",
        )


def _row(path: PathReport, protocol: str) -> tuple[str, ...]:
    lanes = ", ".join(f"{lane.transport}/{lane.device}" for lane in path.transports)
    return (
        path.path,
        f"{path.source} to {path.target}",
        lanes or ("TCP" if protocol == "tcp" else "TLS over TCP"),
        f"{format_size(path.bytes_per_second)}/s",
        "-" if path.packets is None else f"+{path.packets:,}",
        "yes" if path.rdma_used else "EXPECTED" if path.rdma_expected else "no",
    )
