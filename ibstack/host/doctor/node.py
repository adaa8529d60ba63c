"""`ibstack doctor`: checks this node, or a compute node through a short job, from inside the image where it can."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ibstack.core.backends.queue import Queue
from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, OK, SKIPPED, Check
from ibstack.core.fabric.node_report import NodeReport, examine
from ibstack.core.fabric.ports import SYSFS
from ibstack.core.files import ibstack_home, tail
from ibstack.core.planning.resources import Resources, plan_resources
from ibstack.core.records import decode, read_record
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.commands import mark_persistent_reasons, user_name
from ibstack.core.slurm.jobs import Group
from ibstack.core.slurm.site import Site
from ibstack.core.units import plural
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.roles import role_command, role_variables
from ibstack.host.images.signing import trusted_image
from ibstack.host.interrupts import signals_as_interrupts
from ibstack.host.runs.run_record import new_record, temporary_run_directory, with_image
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.sbatch_trial import refine_by_trials
from ibstack.host.slurm.site_reader import read_site

_ROLE = "diagnostics.doctor"
_CONTAINER_SECONDS = 180
_JOB_MEMORY = 2**30


def examine_sysfs(spec: Spec, sysfs: Path) -> NodeReport:
    """Examines a copy of another node's sysfs, which needs neither Slurm nor an image."""
    try:
        manifest = trusted_image(spec, Apptainer.find()).manifest
    except IbstackError:
        manifest = None
    report = examine(spec, manifest, sysfs)
    report.checks.append(Check("devices", SKIPPED, "those of another sysfs cannot be opened"))
    return report


def examine_here(spec: Spec) -> NodeReport:
    tools, _, record = _check_tools(spec)
    report = None
    if record:
        report, errors = _report_from_inside(record)
        if not report:
            tools.append(
                Check("container", FAILED, f"it does not run: {errors[-500:]}", "check `bind` and your Apptainer.")
            )
    if not report:
        report = examine(spec, None, SYSFS)
        report.checks.append(Check("devices", SKIPPED, "they are tried from inside the image"))
    report.checks[:0] = tools
    return report


def _report_from_inside(record: RunRecord) -> tuple[NodeReport | None, str]:
    """The report from inside the container, and what the role wrote to stderr."""
    with temporary_run_directory(record) as run:
        try:
            answer = subprocess.run(
                role_command(run, _ROLE),
                env=role_variables(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_CONTAINER_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return None, "it timed out"
    return _parse(answer.stdout.strip().rpartition("\n")[2]), answer.stderr.strip()


def examine_in_job(spec: Spec, waiting: Callable[[str], None]) -> NodeReport:
    tools, resources, record = _check_tools(spec)
    if not record or not resources:
        return NodeReport("", [], tools)
    ibstack_home().mkdir(parents=True, exist_ok=True)
    with temporary_run_directory(record, ibstack_home()) as run:
        folder = run.path
        run.logs.mkdir()
        body = f"{shlex.join(role_command(run, _ROLE, 'job'))} >{shlex.quote(str(folder))}/report.json"
        (folder / "job.sh").write_text(f"#!/bin/bash\n{spec.prologue}\n{body}\n")
        ending = _run_job(spec, resources.groups[0], folder, waiting)
        report = read_record(folder / "report.json", NodeReport)
        if not report:
            said = " ".join(tail(folder / "logs/doctor.log", 4).split())
            hint = "the node needs Apptainer, the image and your home folder; `prologue` can load modules."
            report = NodeReport("", [], [Check("job", FAILED, f"it {ending} without a report. {said}".strip(), hint)])
    report.checks[:0] = tools
    return report


def _check_tools(spec: Spec) -> tuple[list[Check], Resources | None, RunRecord | None]:
    site, resources, stage = Site(), None, "Apptainer"
    try:
        queued = replace(spec, workers=spec.workers or 1)
        adapter = Slurm(spec.slurm)
        resources = plan_resources(queued, site := refine_by_trials(adapter, queued, read_site(adapter)))
        size = f"{plural(resources.workers, 'worker')} on {plural(resources.nodes, 'node')}"
        found = [Check("Slurm", OK, f"it answers, and can take {size}")]
    except IbstackError as error:
        found = [Check("Slurm", FAILED, error.message, error.hint)]
    try:
        if spec.has_image:
            found.append(Check(stage, OK, str(Apptainer.find())))
        stage = "image"
        record = with_image(new_record(spec, "doctor"), site)
    except IbstackError as error:
        return [*found, Check(stage, FAILED, error.message, error.hint)], resources, None
    versions = f"roles run on {record.python}"
    if record.has_ibstack_image:
        versions = "Dask {dask}, UCX {ucx}".format(**record.versions)
    return [*found, Check(stage, OK, f"{record.spec.image}: {versions}")], resources, record


def _parse(text: str) -> NodeReport | None:
    try:
        return decode(NodeReport, json.loads(text))
    except (ValueError, TypeError):
        return None


def _run_job(spec: Spec, group: Group, folder: Path, waiting: Callable[[str], None]) -> str:
    """Runs the folder's job.sh where workers would run, and returns how the job ended."""
    adapter, user, name = Slurm(spec.slurm), user_name(), f"doctor.{os.urandom(4).hex()}"
    queue = Queue(adapter.settings, user)
    own = [f"--job-name={name}", f"--chdir={folder}", jobs.log_option(folder, "doctor.log"), "--time=5"]
    own += jobs.size_options(spec.slurm, 1, 1)
    own += [option for option in group.options if not option.startswith(("--time", "--exclusive"))]
    own += jobs.memory_options(spec.slurm.memory_request, _JOB_MEMORY, 1, gpus=bool(group.gres))
    if group.gres:
        own.append(f"--gres={group.gres}:1")
    start, said, reasons = time.monotonic(), "", dict[str, float]()
    with signals_as_interrupts():
        try:
            job_id = adapter.submit(jobs.sbatch(adapter.settings, own, spec.slurm.options, [str(folder / "job.sh")]))
            while True:
                time.sleep(min(1 + (time.monotonic() - start) / 5, 30))
                rows, several = adapter.jobs(queue, [name]), spec.names_several_partitions
                row = next(
                    iter(mark_persistent_reasons(rows, reasons, time.monotonic(), has_alternatives=several)), None
                )
                if not row or row.ended:
                    return row.ending() if row else "ended"
                if row.hopeless:
                    return f"could never start ({row.why()}), and so ended"
                if row.pending and row.why() != said:
                    waiting(f"Job {job_id} is pending: {(said := row.why())}.")
        finally:
            adapter.call(queue.cancel_command(name), attempts=3)
