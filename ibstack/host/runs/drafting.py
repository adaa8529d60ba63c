"""What a run brings from the submitting shell: its image, its Python and its variables."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ibstack._version import __version__
from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, release_of
from ibstack.core.ownership import objection_to
from ibstack.core.planning.image_fit import check_image
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import user_name
from ibstack.core.slurm.site import Site
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.mounts import check_binds_without_container, is_the_images
from ibstack.host.environments.contents import source_folders
from ibstack.host.environments.location import find_environment
from ibstack.host.environments.trial import check_files, run_trial
from ibstack.host.images.integrity import stamp_of
from ibstack.host.images.signing import signed_hash, trusted_image


def foreign_module(folder: Path) -> str:
    """Names a module in the folder whose code another account decides. Libraries try optional imports unasked."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_module = entry.name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{entry.path}/__init__.py")
            if is_module and os.path.exists(entry) and (objection := objection_to(Path(entry))):
                return f"{entry.name} {objection}"
    return ""


def new_record(spec: Spec, name: str) -> RunRecord:
    """With python_env as a folder, and with nothing known of the image yet."""
    if not spec.has_image:
        check_binds_without_container(spec, Path.cwd())
    record = RunRecord(
        name=name,
        token=os.urandom(4).hex(),
        user=user_name(),
        created=time.time(),
        image=spec.image,
        workdir=str(Path.cwd()),
        imports_from_workdir=not (objection_to(Path.cwd()) or foreign_module(Path.cwd())),
        groups=(),
        scheduler_time=0,
        versions={"ibstack": __version__},
        spec=spec,
    )
    if not spec.python_env:
        return record if spec.has_image else replace(record, python=sys.executable)
    environment = find_environment(spec.python_env)
    check_files(environment, spec)
    return replace(
        record,
        spec=replace(spec, python_env=str(environment.prefix)),
        python=record.python if spec.has_image else str(environment.python),
        env_folders=tuple(map(str, environment.interpreter_prefixes)),
        source_folders=tuple(str(folder) for folder in source_folders(environment) if not is_the_images(folder)),
    )


def with_image(record: RunRecord, site: Site) -> RunRecord:
    """Raises unless the image is there, is trusted and can serve the run."""
    if not record.spec.has_image:
        return record
    image = trusted_image(record.spec, Apptainer.find())
    check_image(record.spec, site, image.manifest)
    return replace(
        record,
        image=str(image.path),
        image_stamp=stamp_of(image.path),
        image_sha256=signed_hash(image.path, record.spec, Apptainer.find()) if record.spec.trusted_keys else "",
        is_gpu_image=image.manifest.flavour != "cpu",
        versions=image.manifest.versions | record.versions,
    )


def with_trial(record: RunRecord) -> RunRecord:
    """Raises unless the runtime works on the run's Python and Dask. An image's manifest may tell that already."""
    spec = record.spec
    is_the_images_dask = spec.has_image and not spec.python_env
    if is_the_images_dask and OLDEST_DASK <= release_of(record.versions["dask"]) <= NEWEST_TESTED_DASK:
        return record
    # A bind that is missing gets an error of its own.
    with without_jobs(replace(record, spec=replace(spec, bind=(), preload=()))) as run:
        return replace(record, versions=record.versions | run_trial(run))


@contextmanager
def without_jobs(record: RunRecord, parent: Path | None = None) -> Iterator[RunDirectory]:
    """A run directory with a record and nothing else, for a role that needs no scheduler."""
    with tempfile.TemporaryDirectory(prefix="ibstack-", dir=parent) as folder:
        run = RunDirectory(Path(folder))
        write_record(run.record_file, record)
        yield run
