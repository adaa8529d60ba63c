"""doctor and verify."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.options import RUN_KEYS, JsonFlag, RunArgument, takes_settings
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import IbstackError, InputError
from ibstack.core.fabric.transfers import PathReport
from ibstack.core.records import decode, encode
from ibstack.core.settings import kinds
from ibstack.core.units import format_size

if TYPE_CHECKING:
    from ibstack.host.settings.layers import Settings


@takes_settings(*RUN_KEYS)
def doctor(
    settings: Settings,
    job: Annotated[bool, typer.Option("--job", help="Check a compute node, through a short job.")] = False,
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="Read this copy of a node's /sys.")] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save this site's facts for a bug report.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check Slurm, the image, and that RDMA works from inside it.

    Example: ibstack doctor --job --partition compute
    """
    from ibstack.core.fabric.checks import FAILED
    from ibstack.host.doctor import node as examiner

    if sysfs and job:
        raise InputError("--sysfs and --job contradict each other.", "a job reads its own node's /sys.")
    if sysfs and not sysfs.is_dir():
        raise InputError(
            f"{sysfs} is not a folder.", "give the folder that stands for /sys, with class/infiniband in it."
        )
    if sysfs and sysfs.resolve() != Path("/sys"):
        report = examiner.examine_sysfs(settings.spec, sysfs)
    else:
        report = examiner.examine_in_job(settings.spec, print_remark) if job else examiner.examine_here(settings.spec)
    if as_json:
        print_json(report)
    else:
        rows = [("ok", "node", report.host)] if report.host and not sysfs else []
        for check in report.checks:
            rows += [(check.status, check.name, check.detail), *[("", "", f"Hint: {check.hint}")] * bool(check.hint)]
        print(table(rows))
    if bundle:
        from ibstack.host.slurm.bundle import gather_bundle

        bundle.write_text(json.dumps(encode(gather_bundle(settings.spec, report.checks)), indent=1) + "\n")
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

    byte_count, directory = kinds.size(2**20).read(kinds.Text(size)), select_run(run)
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
