"""Gathers the facts of site and image once, and has the planner make a Submission of them."""

import os
import random
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.ownership import world_writable_ancestor
from ibstack.core.run.directory import runs_index
from ibstack.core.run.files import RunRecord, Variables
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.core.submission import Draft, Submission, plan_submission
from ibstack.core.variables import matching
from ibstack.host.container.mounts import check_sources
from ibstack.host.dask_files import check_dask_files
from ibstack.host.environments.location import activated_environment, is_this_environment, loads_node_software
from ibstack.host.runs.run_record import foreign_module, new_record, with_image, with_trial
from ibstack.host.slurm.adapter import Slurm, UnknownCluster
from ibstack.host.slurm.allocation_reader import read_allocation
from ibstack.host.slurm.sbatch_trial import SbatchTrial, refine_by_trials, try_sbatch
from ibstack.host.slurm.site_reader import read_site

_QUALITIES = "amber brisk calm deft eager fleet glad hardy keen lively merry nimble quick spry swift tidy"
_ANIMALS = "badger crane finch gecko heron ibex koala lynx marten newt otter puffin raven stoat tern wren"
_GPU_REQUEST = re.compile(r"--gres=(.*,)?gpu|--gpus|-G")


def prepare(
    spec: Spec, *, dry_run: bool = False, client: Sequence[str] = (), clients: int = 0, saved_site: Site | None = None
) -> Submission:
    """Check all that can be checked before queueing. `clients` jobs will each run the `client` command."""
    check_dask_files()
    notes: list[str] = []
    image_problem = None
    if spec.here:
        spec = replace(spec, slurm=replace(spec.slurm, cluster=None))  # An allocation is on its own cluster.
        site = Site(allocation=read_allocation(Slurm(spec.slurm)), name=os.environ.get("SLURM_CLUSTER_NAME", ""))
    else:
        site = saved_site or _read_queues_site(spec, notes if dry_run else None)

    path, passed = _runs_folder(spec) / (spec.name or _fresh_name(spec)), matching(os.environ, spec.pass_env)
    record = replace(new_record(spec, path.name), client_jobs=clients, passed_names=tuple(sorted(passed)))
    try:
        record = with_image(record, site)
    except InputError as error:
        image_problem = error
        notes.append(f"A real submission would stop at the image: {error.message}")
    else:
        record = replace(with_trial(record), created=time.time())
    notes += _remarks(record)

    submission = plan_submission(Draft(path, record, tuple(client), Variables(passed)), site)
    if dry_run:
        verdicts = _try_first_jobs(submission) if site.partitions and not saved_site else {}
        notes += [f"Slurm would refuse the {role} job. {v.refusal}" for role, v in verdicts.items() if v.refusal]
        if not any(verdict.refusal for verdict in verdicts.values()):
            submission = replace(submission, expected_start=verdicts.get("workers", SbatchTrial()).start or None)
    elif image_problem:  # Only now: a request that the site cannot meet is not worth building an image for.
        raise image_problem
    else:
        check_sources(spec, Path(record.workdir))
    return replace(submission, notes=(*submission.notes, *notes))


def _read_queues_site(spec: Spec, notes: list[str] | None) -> Site:
    """With `notes`, a Slurm that cannot be asked is noted there, and is no error."""
    adapter = Slurm(spec.slurm)
    try:
        return refine_by_trials(adapter, spec, read_site(adapter))
    except IbstackError as error:
        if notes is None or isinstance(error, UnknownCluster):
            raise
        notes.append(f"Not checked against the cluster's limits: {error.message}")
        return Site()


def _remarks(record: RunRecord) -> Iterator[str]:
    spec = record.spec
    if record.why_no_image:
        yield f"This run has no image, because {record.why_no_image}"
    if spec.has_image and loads_node_software(spec.prologue):
        yield "An image has neither the prologue's search paths nor the node's programs. With --image none, tasks have both."
    name = activated_environment(spec.prologue)
    if name and not spec.python_env and (spec.has_image or not is_this_environment(name)):
        python = "the image's Python" if spec.has_image else "the Python that submits"
        yield f"The prologue activates {name}, but workers run {python}. Set `python_env: {name}` to run on it."
    if found := foreign_module(Path.cwd()):
        yield (
            f"Workers import from the working folder only for a script that lies in it, because {found}. "
            "`ibstack trust` changes that."
        )
    if not spec.cpu_workers and spec.cpu_options:
        yield "cpu_options is for cpu_workers, and there are none."
    if spec.cpu_workers and spec.cpu_options is None:
        for option in filter(_GPU_REQUEST.match, spec.slurm.options):
            yield f"The CPU workers' jobs also get {option}. --cpu-options '[]' leaves slurm.options out of them."
    for pattern in spec.pass_env:
        if not matching(os.environ, [pattern]):
            yield f"pass_env names {pattern}, which is not set in this shell."


def _try_first_jobs(submission: Submission) -> dict[str, SbatchTrial]:
    """What sbatch and the site's own filters say to the first job of each role that it would get."""
    settings, verdicts = submission.record.spec.slurm, {}
    for job in submission.jobs:
        if job.role not in verdicts and job.argv == list(job.request.sbatch):
            verdicts[job.role] = try_sbatch(Slurm(settings), job.argv[len(settings.submit_command) :])
    return verdicts


def _runs_folder(spec: Spec) -> Path:
    folder = (Path(spec.runs_dir).expanduser() if spec.runs_dir else runs_index()).resolve()
    if "\\" in str(folder) or "\n" in str(folder):
        raise InputError(
            f"runs_dir: Slurm cannot write logs under {str(folder)!r}.",
            "choose a path with no backslash or line break.",
        )
    if exposed := world_writable_ancestor(folder):
        raise InputError(
            f"runs_dir: every account can write to {exposed}, and so could swap the job scripts in it for its own.",
            f"choose another folder, or run `chmod +t {shlex.quote(str(exposed))}`.",
        )
    return folder


def _fresh_name(spec: Spec) -> str:
    dice = random.SystemRandom()
    name = f"{dice.choice(_QUALITIES.split())}-{dice.choice(_ANIMALS.split())}"
    while os.path.lexists(runs_index() / name) or os.path.lexists(_runs_folder(spec) / name):
        name += str(dice.randrange(10))
    return name
