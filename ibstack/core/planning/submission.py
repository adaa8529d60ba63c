"""From settings and facts to a Submission: a run's record and sbatch commands. A dry run prints it; submit executes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ibstack.core.fabric.footprint import footprint_warnings
from ibstack.core.manifest import Manifest
from ibstack.core.planning.allocation import plan_in_allocation
from ibstack.core.planning.resources import Resources, plan_resources
from ibstack.core.run.files import RunRecord, Variables
from ibstack.core.settings.spec import GUARDED_DASHBOARD, UNAUTHENTICATED, Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import SCHEDULER_ID, Array
from ibstack.core.slurm.site import Site


class Environment(NamedTuple):
    """What is known of python_env."""

    folders: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Origin:
    """Who submits, from where, and into which directory."""

    path: Path
    token: str
    user: str
    created: float
    workdir: str
    image: str
    container: tuple[str, ...]
    """The apptainer command, up to the image."""
    client: tuple[str, ...] = ()
    client_jobs: int = 0
    """So many jobs each run the `client` command."""
    environment: Environment = Environment()  # noqa: RUF009
    variables: Variables = field(default_factory=Variables)
    folder_query: tuple[str, ...] = ("", "", "--")
    """The arguments of slurm/folders.sh."""
    image_stamp: str = ""


@dataclass(frozen=True)
class Job:
    role: str
    argv: list[str]
    array: Array | None = None


@dataclass(frozen=True)
class Submission:
    origin: Origin
    site: Site
    manifest: Manifest
    resources: Resources
    record: RunRecord
    jobs: tuple[Job, ...]
    notes: tuple[str, ...]
    expected_start: str | None = None
    """Slurm's, for the first worker job. Only a dry run asks."""


def plan_submission(spec: Spec, site: Site, manifest: Manifest, origin: Origin) -> Submission:
    asked, spec = spec, replace(spec, slurm=spec.slurm.addressed())
    if spec.dashboard_secret is None and spec.dashboard != "off" and "dashboard_secret" in manifest.setting_keys:
        spec = replace(spec, dashboard=GUARDED_DASHBOARD, dashboard_secret=True)
    resources = (
        plan_in_allocation(spec, site.allocation) if site.allocation else plan_resources(spec, site, origin.client_jobs)
    )
    record = RunRecord(
        name=origin.path.name,
        token=origin.token,
        user=origin.user,
        created=origin.created,
        image=origin.image,
        workdir=origin.workdir,
        groups=resources.groups,
        scheduler_time=resources.scheduler_time,
        versions=manifest.versions | dict(origin.environment.versions),
        client_jobs=origin.client_jobs,
        spec=_with_unqueued_jobs(resources.spec, origin.path) if resources.spec.has_unqueued_jobs else resources.spec,
        room=resources.room,
        env_folders=origin.environment.folders,
        source_folders=origin.environment.sources,
        can_adapt_later=bool(manifest.setting_keys),
        cluster=site.name,
        image_stamp=origin.image_stamp,
        asked=asked,
        passed_names=tuple(sorted(origin.variables.passed)),
    )
    notes = (*resources.notes, *footprint_warnings(spec, resources.groups[0].memory_per_worker))
    if spec.protocol in UNAUTHENTICATED:
        risk = f"{spec.protocol}:// has no authentication: any user of the cluster could run code as you."
        notes += (f"{risk} --protocol tls-ucx keeps them out.",)
    if spec.dashboard_secret is False and spec.dashboard != "off":
        who = "the scheduler's node" if spec.dashboard.startswith(("127.", "localhost")) else "the cluster"
        notes += (
            f"The dashboard at {spec.dashboard} is open to every user of {who}. dashboard_secret: true closes it.",
        )
    return Submission(origin, site, manifest, resources, record, tuple(_jobs(resources, record, origin)), notes)


def _with_unqueued_jobs(spec: Spec, run: Path) -> Spec:
    """One script takes the place of Slurm's commands, so all else treats such jobs like any other."""
    submit, queue, cancel = (
        ("bash", str(run / "slurm/unqueued.sh"), str(run), verb) for verb in ("sbatch", "squeue", "scancel")
    )
    return replace(spec, slurm=replace(spec.slurm, submit_command=submit, queue_command=queue, cancel_command=cancel))


def _jobs(resources: Resources, record: RunRecord, origin: Origin) -> Iterator[Job]:
    spec, path = record.spec, origin.path
    after = "" if spec.has_unqueued_jobs else SCHEDULER_ID

    def single_node_job(role: str, log: str, options: list[str], script: str, *arguments: str) -> Job:
        own = [f"--job-name={record.job_name(role)}", f"--chdir={path}", jobs.log_option(path, log)]
        own += options
        extra = spec.clients.options if role == "clients" else None
        words = [str(path / "slurm" / script), str(path), *arguments]
        return Job(role, jobs.sbatch(spec.slurm, own, spec.scheduler.options if extra is None else extra, words))

    yield single_node_job("scheduler", "scheduler.log", [*resources.scheduler_options], "scheduler.sbatch")
    for array in resources.arrays:
        group, name = record.group(array.group), record.job_name("workers")
        yield Job(
            "workers", jobs.array_command(spec.for_group(group.name).slurm, path, name, group, array, after), array
        )
    if count := record.client_jobs:
        options = [
            *resources.client_options,
            *[f"--dependency=after:{after}"] * bool(after),
            *([f"--array=0-{count - 1}"] if count > 1 else []),
        ]
        log = "client-%a.log" if count > 1 else "client-0.log"
        yield single_node_job("clients", log, options, "client.sbatch", str(count), *origin.client)
