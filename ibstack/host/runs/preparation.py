"""Gathers the facts of site and image once, and has the planner make a Submission of them."""

import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.manifest import Manifest
from ibstack.core.planning.image_fit import check_image
from ibstack.core.planning.submission import Environment, Origin, Submission, plan_submission
from ibstack.core.run.directory import runs_index
from ibstack.core.run.files import Variables
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import user_name
from ibstack.core.slurm.site import Site
from ibstack.core.variables import matching, of_shell
from ibstack.host.container.apptainer import Apptainer, Bind
from ibstack.host.container.mounts import check_sources, folder_query, is_the_images, run_binds, script_binds
from ibstack.host.environments.contents import source_folders
from ibstack.host.environments.location import activated_environment, find_environment
from ibstack.host.environments.trial import check_files, try_in_image
from ibstack.host.images.integrity import stamp_of
from ibstack.host.images.signing import trusted_image
from ibstack.host.images.store import Image
from ibstack.host.slurm.adapter import Slurm, UnknownCluster
from ibstack.host.slurm.allocation_reader import read_allocation
from ibstack.host.slurm.rehearsal import Verdict, rehearse, with_slurms_word
from ibstack.host.slurm.site_reader import read_site

_QUALITIES = "amber brisk calm deft eager fleet glad hardy keen lively merry nimble quick spry swift tidy"
_ANIMALS = "badger crane finch gecko heron ibex koala lynx marten newt otter puffin raven stoat tern wren"
_GPU_REQUEST = re.compile(r"--gres=(.*,)?gpu|--gpus|-G")


def prepare(
    spec: Spec, *, dry_run: bool = False, client: Sequence[str] = (), clients: int = 0, saved_site: Site | None = None
) -> Submission:
    """Check all that can be checked before queueing. `clients` jobs will each run the `client` command."""
    if spec.here:  # An allocation is on its own cluster.
        spec = replace(spec, slurm=replace(spec.slurm, cluster=None))
    adapter, notes = Slurm(spec.slurm), list(_remarks(spec))
    site, apptainer, image, image_problem = Site(), Apptainer(), Image(Path(spec.image), Manifest()), None
    asked_at = time.time()
    try:
        if spec.here:
            site = Site(allocation=read_allocation(adapter), name=os.environ.get("SLURM_CLUSTER_NAME", ""))
        else:
            site = saved_site or with_slurms_word(adapter, spec, read_site(adapter))
    except IbstackError as error:
        if not dry_run or spec.here or isinstance(error, UnknownCluster):
            raise
        notes.append(f"Not checked against the cluster's limits: {error.message}")
    try:
        apptainer = Apptainer.find()
        image = trusted_image(spec, apptainer)
        check_image(spec, site, image.manifest)
    except InputError as error:
        image_problem = error
        notes.append(f"A real submission would stop at the image: {error.message}")
    path = _runs_folder(spec) / (spec.name or _fresh_name(spec))
    spec, origin = gather_origin(spec, path, apptainer, image, client, clients, tried=not image_problem)
    # An allocation's time left counts from when Slurm was asked.
    submission = plan_submission(spec, site, image.manifest, replace(origin, created=asked_at) if spec.here else origin)
    if dry_run:
        verdicts = _slurms_verdicts(adapter, submission) if site.partitions and not saved_site else {}
        notes += [f"Slurm would refuse the {role} job. {v.refusal}" for role, v in verdicts.items() if v.refusal]
        if not any(verdict.refusal for verdict in verdicts.values()):
            submission = replace(submission, expected_start=verdicts.get("workers", Verdict()).start or None)
    elif image_problem:  # Only now: a request that the site cannot meet is not worth building an image for.
        raise image_problem
    else:
        check_sources(spec, Path(origin.workdir))
    return replace(submission, notes=(*submission.notes, *notes))


def gather_origin(
    spec: Spec, path: Path, apptainer: Apptainer, image: Image, client: Sequence[str], clients: int = 0, *, tried: bool
) -> tuple[Spec, Origin]:
    """What the submitting shell brings. python_env comes back as a folder, `tried` in the image."""
    workdir, known = Path.cwd(), Environment()
    if spec.python_env:
        environment = find_environment(spec.python_env)
        check_files(environment, spec)
        spec = replace(spec, python_env=str(environment.prefix))
        sources = [folder for folder in source_folders(environment) if not is_the_images(folder)]
        known = Environment(tuple(map(str, environment.interpreter_prefixes)), tuple(map(str, sources)))
        if tried:
            container = apptainer.exec_command(
                [Bind(f, f, True) for f in (*known.sources, *known.folders)], contain=spec.contain
            )
            known = known._replace(versions=tuple(try_in_image(environment, spec, container, image.path).items()))
    more = [*script_binds(client, workdir), *(Bind(folder, folder) for folder in known.sources)]
    binds = run_binds(spec, path, workdir, read_only=known.folders, more=more)
    return spec, Origin(
        path=path,
        token=os.urandom(4).hex(),
        user=user_name(),
        created=time.time(),
        workdir=str(workdir),
        image=str(image.path),
        container=tuple(apptainer.exec_command(binds, contain=spec.contain)),
        client=tuple(client),
        client_jobs=clients,
        environment=known,
        variables=Variables(matching(os.environ, spec.pass_env), of_shell(os.environ) if clients else {}),
        image_stamp=stamp_of(image.path) if tried else "",
        folder_query=tuple(folder_query(spec, workdir)),
    )


def _remarks(spec: Spec) -> Iterator[str]:
    if not spec.python_env and (name := activated_environment(spec.prologue)):
        yield f"The prologue activates {name}, but workers run the image's Python. Set `python_env: {name}` to run on it."
    if not spec.cpu_workers and spec.cpu_options:
        yield "cpu_options is for cpu_workers, and there are none."
    if spec.cpu_workers and spec.cpu_options is None:
        for option in filter(_GPU_REQUEST.match, spec.slurm.options):
            yield f"The CPU workers' jobs also get {option}. --cpu-options '[]' leaves slurm.options out of them."
    for pattern in spec.pass_env:
        if not matching(os.environ, [pattern]):
            yield f"pass_env names {pattern}, which is not set in this shell."


def _slurms_verdicts(adapter: Slurm, submission: Submission) -> dict[str, Verdict]:
    """What sbatch and the site's own filters say to the first job of each role."""
    spec, verdicts = submission.record.spec, {}
    for job in submission.jobs:
        if job.role not in verdicts and not (job.role == "scheduler" and spec.has_unqueued_jobs):
            verdicts[job.role] = rehearse(adapter, job.argv[len(spec.slurm.submit_command) :])
    return verdicts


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
