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
from ibstack.core.errors import InputError
from ibstack.core.libraries import has_verbs_stack
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.ownership import why_untrusted
from ibstack.core.planning.image_fit import check_image
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord
from ibstack.core.settings.spec import NO_IMAGE, Spec
from ibstack.core.slurm.commands import user_name
from ibstack.core.slurm.site import Site
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.mounts import check_binds_without_container, is_image_folder, needs_a_container, parse_binds
from ibstack.host.environments.contents import source_folders
from ibstack.host.environments.in_image import find_python
from ibstack.host.environments.location import find_environment, find_program, is_environment, is_program
from ibstack.host.environments.trial import UnfitForImage, check_files, needs_the_host, run_trial
from ibstack.host.images import lookup
from ibstack.host.images.integrity import stamp_of
from ibstack.host.images.signing import signed_hash, trusted_image
from ibstack.host.images.spare_ucx import spare_ucx


def foreign_module(folder: Path) -> str:
    """Names a module in the folder whose code another account decides. Libraries try optional imports unasked."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_module = entry.name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{entry.path}/__init__.py")
            if is_module and os.path.exists(entry) and (objection := why_untrusted(Path(entry))):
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
        imports_from_workdir=not (why_untrusted(Path.cwd()) or foreign_module(Path.cwd())),
        groups=(),
        scheduler_time=0,
        versions={"ibstack": __version__},
        spec=spec,
    )
    # An interpreter may be one inside the image, so with_image looks for it.
    return record if spec.has_image and is_program(spec.python_env or "") else _with_hosts_python(record)


def _with_hosts_python(record: RunRecord) -> RunRecord:
    spec = record.spec
    if not spec.python_env:
        return record if spec.has_image else replace(record, python=sys.executable)
    if is_program(spec.python_env) and not is_environment(Path(spec.python_env).expanduser().parent.parent):
        program = find_program(spec.python_env)
        return replace(record, spec=replace(spec, python_env=program), python=program)
    environment = find_environment(spec.python_env)
    check_files(environment)
    return replace(
        record,
        spec=replace(spec, python_env=str(environment.prefix)),
        python=IMAGE_PYTHON if record.has_ibstack_image else str(environment.python),
        env_folders=tuple(str(folder) for folder in environment.interpreter_prefixes if not is_image_folder(folder)),
        source_folders=tuple(str(folder) for folder in source_folders(environment) if not is_image_folder(folder)),
    )


def with_image(record: RunRecord, site: Site) -> RunRecord:
    """Raises unless the image is there, is trusted and can serve the run. One that python_env cannot use is dropped."""
    if not record.spec.has_image:
        return _with_spare_ucx(record)
    if record.spec.python_env and not lookup.is_foreign(record.spec):
        if _is_the_images_python(record.spec.python_env):
            record = replace(record, spec=replace(record.spec, python_env=None))
        else:
            record = _with_hosts_python(record)
            if unfit := needs_the_host(record.spec.python_env or ""):
                return _without_image(record, unfit)
    spec = record.spec
    image = trusted_image(spec, Apptainer.find())
    check_image(spec, site, image.manifest)
    record = replace(
        record,
        image=str(image.path),
        image_stamp=stamp_of(image.path),
        image_sha256=signed_hash(image.path, spec, Apptainer.find()) if spec.trusted_keys else "",
        is_gpu_image=image.manifest.flavour != "cpu",
        is_foreign_image=image.manifest.is_foreign,
        versions=image.manifest.versions | record.versions,
    )
    return _with_spare_ucx(_with_foreign_python(record)) if record.is_foreign_image else record


def _is_the_images_python(reference: str) -> bool:
    return is_program(reference) and Path(reference).parent in (Path(), Path(IMAGE_PYTHON).parent)


def _with_foreign_python(record: RunRecord) -> RunRecord:
    spec = record.spec
    if spec.python_env and not is_program(spec.python_env):
        return _with_hosts_python(record)
    with temporary_run_directory(_for_a_trial(record)) as run:
        python = find_python(run, spec.python_env and os.path.expanduser(spec.python_env))
    versions = {"python": python.version, "dask": python.dask}
    return replace(record, python=python.program, versions=record.versions | versions)


def _with_spare_ucx(record: RunRecord, preferred_image: str = "") -> RunRecord:
    spec = record.spec
    if not spec.uses_ucx or spec.rdma == "off":
        return record
    if not spec.has_image and has_verbs_stack(Path(record.python).resolve().parent.parent):
        return record
    return replace(record, spare_ucx=spare_ucx(spec, preferred_image))


def _without_image(record: RunRecord, unfit: UnfitForImage) -> RunRecord:
    """Raises if that would take away what a container was asked to enforce."""
    spec = record.spec
    if setting := needs_a_container(spec, Path.cwd()):
        hint = f"with {setting}, it cannot run without an image either. {unfit.hint}"
        raise InputError(unfit.message, hint, excerpt=unfit.excerpt)
    reason = f"{unfit.message.rstrip('.')} ({unfit.excerpt.splitlines()[-1]})." if unfit.excerpt else unfit.message
    bare = replace(
        record,
        image=NO_IMAGE,
        spec=replace(spec, image=NO_IMAGE),
        why_no_image=reason,
        image_stamp="",
        is_gpu_image=False,
        is_foreign_image=False,
        versions={"ibstack": __version__},
    )
    return _with_spare_ucx(_with_hosts_python(bare), spec.image)


def with_trial(record: RunRecord) -> RunRecord:
    """Raises unless the runtime works on the run's Python and Dask. An image's manifest may tell that already."""
    is_known = record.has_ibstack_image and not record.spec.python_env
    if is_known and OLDEST_DASK <= release_of(record.versions["dask"]) <= NEWEST_TESTED_DASK:
        return record
    try:
        with temporary_run_directory(_for_a_trial(record)) as run:
            return replace(record, versions=record.versions | run_trial(run))
    except UnfitForImage as unfit:
        return with_trial(_without_image(record, unfit))


def _for_a_trial(record: RunRecord) -> RunRecord:
    """A bind that is missing gets an error of its own."""
    binds = parse_binds(record.spec.bind, Path.cwd())
    present = tuple(bind.text() for bind in binds if os.path.exists(bind.source))
    return replace(record, spec=replace(record.spec, bind=present, preload=()))


@contextmanager
def temporary_run_directory(record: RunRecord, parent: Path | None = None) -> Iterator[RunDirectory]:
    """A run directory with a record and nothing else, for a role that needs no scheduler."""
    with tempfile.TemporaryDirectory(prefix="ibstack-", dir=parent) as folder:
        run = RunDirectory(Path(folder))
        write_record(run.record_file, record)
        yield run
