"""`ibstack doctor`: checks this node, or a compute node through a short job, from inside the image where it can."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, OK, SKIPPED, Check, attempt
from ibstack.core.fabric.node_report import NodeReport, examine
from ibstack.core.fabric.ports import SYSFS
from ibstack.core.files import ibstack_home, read_json, tail
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.planning.resources import make_plan
from ibstack.core.settings.schema import to_dict
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.commands import user_name
from ibstack.core.units import plural
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.clients import client_environment, signals_as_interrupts
from ibstack.host.container.mounts import parse_bind
from ibstack.host.images.for_run import image_for_run
from ibstack.host.images.store import Image
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.site_reader import read_site

_CONTAINER_SECONDS = 180
_JOB_OPTIONS = ("--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--time=5")
_JOB_MEMORY = 2**30


def examine_sysfs(spec: Spec, sysfs: Path) -> NodeReport:
    """Of a copy of another node's sysfs, which needs neither Slurm nor an image."""
    try:
        manifest = image_for_run(spec, Apptainer.find()).manifest
    except IbstackError:
        manifest = None
    report = examine(spec, manifest, sysfs)
    report.checks.append(Check("devices", SKIPPED, "those of another sysfs cannot be opened"))
    return report


def examine_here(spec: Spec) -> NodeReport:
    tools, image = _check_tools(spec)
    report = None
    if image:
        try:
            answer = subprocess.run(
                ["bash", "-c", _container_script(spec, image)],
                env=client_environment(),
                capture_output=True,
                text=True,
                timeout=_CONTAINER_SECONDS,
                check=False,
            )
            report, errors = _parse(answer.stdout.strip().rpartition("\n")[2]), answer.stderr.strip()
        except subprocess.TimeoutExpired:
            errors = "it timed out"
        if not report:
            tools.append(
                Check("container", FAILED, f"it does not run: {errors[-500:]}", "check `bind` and your Apptainer.")
            )
    if not report:
        report = examine(spec, image.manifest if image else None, SYSFS)
        report.checks.append(Check("devices", SKIPPED, "they are tried from inside the image"))
    report.checks[:0] = tools
    return report


def examine_in_job(spec: Spec, waiting: Callable[[str], None]) -> NodeReport:
    tools, image = _check_tools(spec)
    if not image or any(check.status == FAILED for check in tools):
        return NodeReport("", [], tools)
    ibstack_home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=ibstack_home()) as name:
        folder = Path(name)
        (folder / "logs").mkdir()
        body = f"{{ {_container_script(spec, image, 'job')}\n}} >{shlex.quote(name)}/report.json"
        (folder / "job.sh").write_text(f"#!/bin/bash\n{spec.prologue}\n{body}\n")
        ending = _run_job(spec, folder, waiting)
        report = _parse(json.dumps(read_json(folder / "report.json")))
        if not report:
            said = " ".join(tail(folder / "logs/doctor.log", 4).split())
            hint = "the node needs Apptainer, the image and your home folder; `prologue` can load modules."
            report = NodeReport("", [], [Check("job", FAILED, f"it {ending} without a report. {said}".strip(), hint)])
    report.checks[:0] = tools
    return report


def _check_tools(spec: Spec) -> tuple[list[Check], Image | None]:
    def cluster() -> str:
        adapter = Slurm(spec.slurm)
        adapter.require()
        plan = make_plan(spec, read_site(adapter))
        return f"it answers, and can take {plural(plan.workers, 'worker')} on {plural(plan.nodes, 'node')}"

    found, stage = [attempt("Slurm", cluster)], "Apptainer"
    try:
        apptainer = Apptainer.find()
        found.append(Check(stage, OK, f"{apptainer.flavour} {'.'.join(map(str, apptainer.version))}"))
        stage = "image"
        image = image_for_run(spec, apptainer)
    except IbstackError as error:
        return [*found, Check(stage, FAILED, error.message, error.hint)], None
    versions = image.manifest.versions
    return [*found, Check(stage, OK, f"{spec.image}: Dask {versions['dask']}, UCX {versions['ucx']}")], image


def _container_script(spec: Spec, image: Image, *arguments: str) -> str:
    """With the devices passed in as slurm/common.sh does it."""
    binds = [parse_bind(text, Path.cwd()) for text in spec.bind]
    container = shlex.join(Apptainer.find().exec_command(binds, contain=spec.contain))
    if spec.contain:
        container += " $([ -d /dev/infiniband ] && echo --bind /dev/infiniband)"
    if image.manifest.flavour != "cpu":
        container += " $([ -e /dev/nvidiactl ] && echo --nv)"
    runtime = shlex.join([str(image.path), IMAGE_PYTHON, "-I", "-m", "ibstack.runtime.checks", *arguments])
    return f"{container} {runtime} <<<{shlex.quote(json.dumps(to_dict(spec)))}"


def _parse(text: str) -> NodeReport | None:
    try:
        values = json.loads(text)
        return NodeReport(values["host"], values["rdma_devices"], [Check(**check) for check in values["checks"]])
    except (ValueError, KeyError):
        return None


def _run_job(spec: Spec, folder: Path, waiting: Callable[[str], None]) -> str:
    """Where workers would run. Returns how the job ended."""
    adapter, user, name = Slurm(spec.slurm), user_name(), f"doctor.{os.urandom(4).hex()}"
    group = make_plan(spec, read_site(adapter)).groups[0]
    own = [f"--job-name={name}", f"--chdir={folder}", jobs.log_option(folder, "doctor.log"), *_JOB_OPTIONS]
    own += [option for option in group.options if not option.startswith(("--time", "--exclusive"))]
    own += jobs.memory_options(spec.slurm.memory_request, _JOB_MEMORY, 1, gpus=bool(group.gres))
    own += [f"--gres={group.gres}:1"] * bool(group.gres)
    start, said = time.monotonic(), ""
    with signals_as_interrupts():
        try:
            job_id = adapter.submit(jobs.sbatch(spec.slurm, own, spec.slurm.options, [str(folder / "job.sh")]))
            while True:
                time.sleep(min(1 + (time.monotonic() - start) / 5, 30))
                row = next(iter(adapter.queue(user, [name])), None)
                if not row or row.ended:
                    return row.ending() if row else "ended"
                if row.hopeless:
                    return f"could never start ({row.why()}), and so ended"
                if row.pending and row.why() != said:
                    waiting(f"Job {job_id} is pending: {(said := row.why())}.")
        finally:
            adapter.cancel(user, name)
