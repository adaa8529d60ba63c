"""From a Plan to a Submission: every file and command of a run. A dry run prints it; submit executes it."""

from __future__ import annotations

import json
import os
import random
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.manifest import IMAGE_PYTHON, Manifest
from ibstack.core.planning.resources import Plan, make_plan
from ibstack.core.run.directory import RunRecord, runs_index
from ibstack.core.settings.spec import UNAUTHENTICATED, Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.commands import slurm_command, user_name
from ibstack.core.slurm.jobs import SCHEDULER_ID, Array
from ibstack.host.assets import asset
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.mounts import check_sources, run_binds, script_binds
from ibstack.host.images.for_run import image_for_run
from ibstack.host.images.store import Image
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.site_reader import Site, read_site

_SCRIPTS = ("common.sh", "scheduler.sbatch", "workers.sbatch", "client.sbatch")
_QUALITIES = "amber brisk calm deft eager fleet glad hardy keen lively merry nimble quick spry swift tidy"
_ANIMALS = "badger crane finch gecko heron ibex koala lynx marten newt otter puffin raven stoat tern wren"


@dataclass(frozen=True)
class Job:
    role: str
    argv: list[str]
    array: Array | None = None


@dataclass(frozen=True)
class Submission:
    path: Path
    record: RunRecord
    plan: Plan
    jobs: tuple[Job, ...]
    files: dict[str, str]
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        listed = [{"role": job.role, "argv": job.argv} for job in self.jobs]
        return {"workers": self.plan.workers, "nodes": self.plan.nodes, "jobs": listed}


def prepare(spec: Spec, *, dry_run: bool = False, client: Sequence[str] = (), clients: int = 0) -> Submission:
    """Check all that can be checked before queueing. `clients` jobs will each run the `client` command."""
    adapter, workdir = Slurm(spec.slurm), Path.cwd()
    notes = []
    site, apptainer, image = Site(), Apptainer(), Image(Path(spec.image), Manifest())
    if dry_run:
        try:
            adapter.require()
            site = read_site(adapter)
        except IbstackError as error:
            notes.append(f"Not checked against the cluster's limits: {error.message}")
        try:
            apptainer = Apptainer.find()
            image = image_for_run(spec, apptainer)
        except InputError as error:
            notes.append(f"The image was not checked: {error.message}")
        plan = make_plan(spec, site, clients)
    else:
        adapter.require()
        plan = make_plan(spec, read_site(adapter), clients)
        apptainer = Apptainer.find()
        image = image_for_run(spec, apptainer)
        check_sources(spec, workdir)
    if spec.protocol in UNAUTHENTICATED:
        notes.append(f"{spec.protocol}:// has no authentication: any user of the cluster could run code as you.")

    path = _runs_folder(spec) / (spec.name or _fresh_name(spec))
    record = RunRecord(
        name=path.name,
        token=os.urandom(4).hex(),
        user=user_name(),
        created=time.time(),
        image=str(image.path),
        workdir=str(workdir),
        groups=plan.groups,
        scheduler_time=plan.scheduler_time,
        versions=image.manifest.versions,
        client_jobs=clients,
        spec=plan.spec,
    )
    queued = _jobs(plan, record, path, client)
    files = {f"slurm/{name}": (asset("slurm") / name).read_text() for name in _SCRIPTS} | {
        "slurm/settings.sh": _script_settings(record, path, apptainer, image, client),
        "slurm/prologue.sh": spec.prologue + "\n",
        "slurm/submit.sh": _replay_script(queued),
        "run.json": json.dumps(record.to_dict(), indent=1) + "\n",
    }
    if dry_run and site.partitions:
        notes += _objections(adapter, queued)
    return Submission(path, record, plan, queued, files, (*plan.notes, *notes))


def _objections(adapter: Slurm, queued: Sequence[Job]) -> list[str]:
    """What sbatch and the site's own filters say to the first job of each role. --test-only queues nothing."""
    program, objections = list(adapter.settings.submit_command), []
    for role, job in {job.role: job for job in reversed(queued)}.items():
        # The script and the scheduler's job do not exist yet.
        options = takewhile(lambda word: word.lstrip("'").startswith("-"), job.argv[len(program) :])
        try:
            adapter.call([*program, "--test-only", *(o for o in options if SCHEDULER_ID not in o), "--wrap=true"])
        except IbstackError as error:
            objections.append(f"Slurm would refuse the {role} job. {error.message}")
    return objections[::-1]


def _runs_folder(spec: Spec) -> Path:
    folder = (Path(spec.runs_dir).expanduser() if spec.runs_dir else runs_index()).resolve()
    if "\\" in str(folder) or "\n" in str(folder):
        raise InputError(
            f"runs_dir: Slurm cannot write logs under {str(folder)!r}.",
            "choose a path with no backslash or line break.",
        )
    return folder


def _fresh_name(spec: Spec) -> str:
    dice = random.SystemRandom()
    name = f"{dice.choice(_QUALITIES.split())}-{dice.choice(_ANIMALS.split())}"
    while os.path.lexists(runs_index() / name) or os.path.lexists(_runs_folder(spec) / name):
        name += str(dice.randrange(10))
    return name


def _jobs(plan: Plan, record: RunRecord, path: Path, client: Sequence[str]) -> tuple[Job, ...]:
    spec = plan.spec

    def single_node_job(role: str, log: str, options: list[str], script: str, *arguments: str) -> Job:
        own = [f"--job-name={record.job_name(role)}", f"--chdir={path}", jobs.log_option(path, log)]
        words = [str(path / "slurm" / script), str(path), *arguments]
        return Job(
            role,
            jobs.sbatch(spec.slurm, [*own, *plan.scheduler_options, *options], spec.scheduler.options, words),
        )

    queued = [single_node_job("scheduler", "scheduler.log", [], "scheduler.sbatch")]
    for array in plan.arrays:
        group, name = record.group(array.group), record.job_name("workers")
        queued.append(Job("workers", jobs.array_command(spec.slurm, path, name, group, array, SCHEDULER_ID), array))
    if count := record.client_jobs:
        options = [f"--dependency=after:{SCHEDULER_ID}", *([f"--array=0-{count - 1}"] if count > 1 else [])]
        log = "client-%a.log" if count > 1 else "client-0.log"
        queued.append(single_node_job("clients", log, options, "client.sbatch", str(count), *client))
    return tuple(queued)


def _script_settings(record: RunRecord, path: Path, apptainer: Apptainer, image: Image, client: Sequence[str]) -> str:
    """The names are those of slurm/settings.example.sh."""
    spec, settings = record.spec, record.spec.slurm

    def of(role: str, program: Sequence[str], *options: str) -> list[str]:
        names = ",".join(map(record.job_name, role.split()))
        return slurm_command(program, [f"--user={record.user}", f"--name={names}", *options])

    binds = run_binds(spec, path, Path(record.workdir)) + script_binds(client, Path(record.workdir))
    listing = (settings.queue_command, "--noheader", "--format=%F")
    values: dict[str, str | int | bool | list[str]] = {
        "workdir": record.workdir,
        "image": record.image,
        "python": IMAGE_PYTHON,
        "scratch_root": os.path.expanduser(spec.scratch),
        "grace": spec.scheduler.grace,
        "startup_timeout": spec.startup_timeout,
        "contain": spec.contain,
        "copy_image": spec.copy_image,
        "gpu_image": image.manifest.flavour != "cpu",
        "container": [
            *apptainer.exec_command(binds, contain=spec.contain),
            *("--pwd", record.workdir),
        ],
        "list_scheduler": of("scheduler", *listing, "--states=PENDING,RUNNING,SUSPENDED,CONFIGURING"),
        "list_workers": of("workers", *listing, "--states=RUNNING"),
        "list_waiting": of("workers clients", *listing, "--states=PENDING"),
        "release": slurm_command(settings.control_command, ["update"]),
        "cancel_pending_workers": of("workers", settings.cancel_command, "--state=PENDING"),
        "cancel_workers": of("workers", settings.cancel_command),
        "cancel_clients": of("clients", settings.cancel_command),
        "cancel_scheduler": of("scheduler", settings.cancel_command),
    }
    return "".join(f"{name}={_in_bash(value)}\n" for name, value in values.items())


def _in_bash(value: str | int | bool | list[str]) -> str:
    if isinstance(value, list):
        return f"({shlex.join(value)})"
    return str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))


def _replay_script(queued: Sequence[Job]) -> str:
    first, *rest = (shlex.join(job.argv) for job in queued)
    lines = ["#!/bin/bash", "# The commands that queued this run.", f"scheduler=$({first})"]
    return (
        "\n".join(lines + [line.replace(f"=after:{SCHEDULER_ID}", "=after:'\"${scheduler%;*}\"'", 1) for line in rest])
        + "\n"
    )
