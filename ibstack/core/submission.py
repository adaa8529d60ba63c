"""From a draft and a site to a Submission: a run's record and its jobs. A dry run prints it; submit executes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ibstack.core.backends.selection import backend_of, choose_backends
from ibstack.core.fabric.rdma_resources import footprint_warnings
from ibstack.core.planning.allocation import plan_in_allocation
from ibstack.core.planning.resources import Resources, plan_resources
from ibstack.core.run.files import RunRecord, Variables
from ibstack.core.settings.spec import UNAUTHENTICATED, Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.jobs import Array, JobRequest
from ibstack.core.slurm.site import Site


@dataclass(frozen=True)
class Draft:
    """A run before it is fitted to a site: its record has no jobs yet."""

    path: Path
    record: RunRecord
    client: tuple[str, ...] = ()
    """The command of its clients."""
    variables: Variables = field(default_factory=Variables)


@dataclass(frozen=True)
class Job:
    role: str
    request: JobRequest
    argv: list[str]
    """The command by which its back end starts it."""
    array: Array | None = None


@dataclass(frozen=True)
class Submission:
    draft: Draft
    site: Site
    resources: Resources
    record: RunRecord
    jobs: tuple[Job, ...]
    notes: tuple[str, ...]
    expected_start: str | None = None
    """Slurm's, for the first worker job. Only a dry run asks."""


def plan_submission(draft: Draft, site: Site) -> Submission:
    asked = draft.record.spec
    spec = replace(asked, slurm=asked.slurm.addressed())
    if site.allocation:
        resources = plan_in_allocation(spec, site.allocation)
    else:
        resources = plan_resources(spec, site, draft.record.client_jobs)
    record = replace(
        draft.record,
        spec=resources.spec,
        asked=asked,
        groups=resources.groups,
        scheduler_time=resources.scheduler_time,
        room=resources.room,
        backends=choose_backends(spec),
        cluster=site.name,
    )
    notes = (*resources.notes, *footprint_warnings(spec, resources.groups[0].memory_per_worker), *_risks(spec))
    return Submission(draft, site, resources, record, tuple(_jobs(resources, record, draft)), notes)


def _risks(spec: Spec) -> Iterator[str]:
    if spec.protocol in UNAUTHENTICATED:
        reach = "any address of its nodes" if spec.protocol == "ucx" else "its nodes"
        risk = (
            f"{spec.protocol}:// has no authentication: any user of the cluster, "
            f"and anybody else who can reach {reach}, could run code as you."
        )
        yield f"{risk} --protocol tls-ucx keeps them out."
    if not spec.dashboard_secret and spec.dashboard != "off":
        who = "the scheduler's node" if spec.dashboard.startswith(("127.", "localhost")) else "the cluster"
        yield f"The dashboard at {spec.dashboard} is open to every user of {who}. dashboard_secret: true closes it."


def _jobs(resources: Resources, record: RunRecord, draft: Draft) -> Iterator[Job]:
    spec, path = record.spec, draft.path
    after = backend_of(record, path, "scheduler").dependency

    def job(role: str, request: JobRequest, array: Array | None = None) -> Job:
        return Job(role, request, backend_of(record, path, role).start_command(request), array)

    def single_node_job(role: str, log: str, tasks: int, options: list[str], script: str, *arguments: str) -> Job:
        own = [f"--job-name={record.job_name(role)}", f"--chdir={path}", jobs.log_option(path, log), *options]
        extra = spec.clients.options if role == "clients" else None
        words = (str(path / "slurm" / script), str(path), *arguments)
        sbatch = jobs.sbatch(spec.slurm, own, spec.scheduler.options if extra is None else extra, words)
        return job(role, JobRequest(record.job_name(role), log, tasks, 0, words, tuple(sbatch)))

    yield single_node_job("scheduler", "scheduler.log", 1, [*resources.scheduler_options], "scheduler.sbatch")
    for array in resources.arrays:
        group, name = record.group(array.group), record.job_name("workers")
        settings = spec.for_group(group.name).slurm
        yield job("workers", jobs.array_request(settings, path, name, group, array, after), array)
    if count := record.client_jobs:
        options = [*resources.client_options]
        if after:
            options.append(f"--dependency=after:{after}")
        if count > 1:
            options.append(f"--array=0-{count - 1}")
        log = "client-%a.log" if count > 1 else "client-0.log"
        yield single_node_job("clients", log, count, options, "client.sbatch", str(count), *draft.client)
