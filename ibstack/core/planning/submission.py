"""From settings and facts to a Submission: a run's record and sbatch commands. A dry run prints it; submit executes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.manifest import Manifest
from ibstack.core.planning.resources import Resources, plan_resources
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.spec import UNAUTHENTICATED, Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import SCHEDULER_ID, Array
from ibstack.core.slurm.site import Site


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


def plan_submission(spec: Spec, site: Site, manifest: Manifest, origin: Origin) -> Submission:
    resources = plan_resources(spec, site, origin.client_jobs)
    record = RunRecord(
        name=origin.path.name,
        token=origin.token,
        user=origin.user,
        created=origin.created,
        image=origin.image,
        workdir=origin.workdir,
        groups=resources.groups,
        scheduler_time=resources.scheduler_time,
        versions=manifest.versions,
        client_jobs=origin.client_jobs,
        spec=resources.spec,
    )
    notes = resources.notes
    if spec.protocol in UNAUTHENTICATED:
        notes += (f"{spec.protocol}:// has no authentication: any user of the cluster could run code as you.",)
    return Submission(origin, site, manifest, resources, record, tuple(_jobs(resources, record, origin)), notes)


def _jobs(resources: Resources, record: RunRecord, origin: Origin) -> Iterator[Job]:
    spec, path = record.spec, origin.path

    def single_node_job(role: str, log: str, options: list[str], script: str, *arguments: str) -> Job:
        own = [f"--job-name={record.job_name(role)}", f"--chdir={path}", jobs.log_option(path, log)]
        own += options
        extra = spec.clients.options if role == "clients" else None
        words = [str(path / "slurm" / script), str(path), *arguments]
        return Job(role, jobs.sbatch(spec.slurm, own, spec.scheduler.options if extra is None else extra, words))

    yield single_node_job("scheduler", "scheduler.log", [*resources.scheduler_options], "scheduler.sbatch")
    for array in resources.arrays:
        group, name = record.group(array.group), record.job_name("workers")
        yield Job("workers", jobs.array_command(spec.slurm, path, name, group, array, SCHEDULER_ID), array)
    if count := record.client_jobs:
        options = [
            *resources.client_options,
            f"--dependency=after:{SCHEDULER_ID}",
            *([f"--array=0-{count - 1}"] if count > 1 else []),
        ]
        log = "client-%a.log" if count > 1 else "client-0.log"
        yield single_node_job("clients", log, options, "client.sbatch", str(count), *origin.client)
