"""Gathers the facts of site and image once, and has the planner make a Submission of them."""

import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.manifest import Manifest
from ibstack.core.planning.image_fit import check_image
from ibstack.core.planning.submission import Job, Origin, Submission, plan_submission
from ibstack.core.run.directory import runs_index
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import user_name
from ibstack.core.slurm.jobs import SCHEDULER_ID
from ibstack.core.slurm.site import Site
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.mounts import check_sources, run_binds, script_binds
from ibstack.host.images.signing import trusted_image
from ibstack.host.images.store import Image
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.site_reader import read_site

_QUALITIES = "amber brisk calm deft eager fleet glad hardy keen lively merry nimble quick spry swift tidy"
_ANIMALS = "badger crane finch gecko heron ibex koala lynx marten newt otter puffin raven stoat tern wren"


def prepare(spec: Spec, *, dry_run: bool = False, client: Sequence[str] = (), clients: int = 0) -> Submission:
    """Check all that can be checked before queueing. `clients` jobs will each run the `client` command."""
    adapter, workdir, notes = Slurm(spec.slurm), Path.cwd(), []
    site, apptainer, image, image_problem = Site(), Apptainer(), Image(Path(spec.image), Manifest()), None
    try:
        site = read_site(adapter)
    except IbstackError as error:
        if not dry_run:
            raise
        notes.append(f"Not checked against the cluster's limits: {error.message}")
    try:
        apptainer = Apptainer.find()
        image = trusted_image(spec, apptainer)
        check_image(spec, site, image.manifest)
    except InputError as error:
        image_problem = error
        notes.append(f"The image was not checked: {error.message}")

    path = _runs_folder(spec) / (spec.name or _fresh_name(spec))
    binds = run_binds(spec, path, workdir) + script_binds(client, workdir)
    container = tuple(apptainer.exec_command(binds, contain=spec.contain))
    token, user = os.urandom(4).hex(), user_name()
    origin = Origin(path, token, user, time.time(), str(workdir), str(image.path), container, tuple(client), clients)
    submission = plan_submission(spec, site, image.manifest, origin)
    if dry_run:
        objections = _objections(adapter, submission.jobs) if site.partitions else []
        return replace(submission, notes=(*submission.notes, *notes, *objections))
    if image_problem:  # Only now: a request that the site cannot meet is not worth building an image for.
        raise image_problem
    check_sources(spec, workdir)
    return submission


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
