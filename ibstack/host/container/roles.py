"""What a role runs in. slurm/container.sh starts every role from these values, in a job or on this host."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ibstack.core.files import NETWORK_FILE_SYSTEMS
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import RunRecord
from ibstack.core.variables import Owner, without
from ibstack.host.assets import asset
from ibstack.host.container import mounts
from ibstack.host.container.apptainer import Apptainer, Bind
from ibstack.host.runtime_archive import make_archive, unpacked
from ibstack.host.shell import assignments, safe_from_scripts


@dataclass(frozen=True)
class Container:
    """The names are those of slurm/settings.example.sh."""

    python: str
    runtime: str
    workdir: str
    python_options: tuple[str, ...] = ()
    """Only an ibstack image's Python is known to find Dask without PYTHONPATH, and only the node's may use ~/.local."""
    image: str = ""
    image_sha256: str = ""
    apptainer: tuple[str, ...] = ()
    """The command, up to its binds. Empty for a role that runs on the node itself."""
    contain: bool = False
    gpu_image: bool = False
    spare_ucx: str = ""
    binds: tuple[str, ...] = ()
    bind_targets: tuple[str, ...] = ()
    """The targets of the user's own binds."""
    linked_folders: tuple[str, ...] = ()
    network_types: str = NETWORK_FILE_SYSTEMS
    reserved_folders: str = mounts.RESERVED


def container_for(
    record: RunRecord, run_path: Path, runtime: Path, workdir: Path, client: Sequence[str], more: Sequence[Bind] = ()
) -> Container:
    """For roles that start in `workdir`. `client` is a command, whose scripts have to be seen."""
    spec, plain = record.spec, Container(record.python, str(runtime), str(workdir))
    if not spec.has_image:
        return plain
    workdirs = (Path(record.workdir), workdir)
    writable = [*record.source_folders, *([] if runtime.is_relative_to(run_path) else [str(runtime)])]
    automatic = [*mounts.script_binds(client, workdir), *(Bind(folder, folder) for folder in writable), *more]
    binds = mounts.run_binds(spec, run_path, *workdirs, read_only=record.env_folders, more=automatic)
    return replace(
        plain,
        python_options=("-s",) if record.is_foreign_image else ("-I",),
        image=record.image,
        image_sha256=record.image_sha256,
        apptainer=tuple(Apptainer.find().exec_command(contain=spec.contain)),
        contain=spec.contain,
        gpu_image=record.is_gpu_image or spec.has_gpus,
        spare_ucx=record.spare_ucx,
        binds=tuple(word for bind in binds for word in bind.arguments()),
        bind_targets=tuple(bind.target for bind in mounts.parse_binds(spec.bind, workdirs[0])),
        linked_folders=(*mounts.linked_folders(*workdirs), *mounts.moved_home()),
    )


def runtime_of(run: RunDirectory) -> Path:
    """The ibstack that the run carries. A run that has no jobs, or was stored without one, gets this ibstack."""
    if not run.runtime_file.exists():
        return unpacked(make_archive())
    with suppress(OSError):  # A full home folder only makes the client slower to start.
        return unpacked(run.runtime_file.read_bytes())
    return run.runtime_file


def role_command(
    run: RunDirectory, role: str, *arguments: str, binds: Sequence[str] = (), action: str = "start_role"
) -> list[str]:
    """Starts a role in the working folder, with further `binds` as the user has written them."""
    here, spec = Path.cwd(), run.record.spec
    own = (bind.text() for bind in mounts.parse_binds(binds, here))
    record = replace(run.record, spec=replace(spec, bind=(*own, *spec.bind)))
    if not spec.has_image:
        mounts.check_binds_without_container(record.spec, here)
    # An unchanged script may load UCX itself, which would read these.
    files = (os.path.abspath(os.path.expanduser(name)) for name in ("~/ucx.conf", "ucx.conf"))
    masks = [Bind(os.devnull, file, read_only=True) for file in files if os.path.exists(file) and not spec.contain]
    container = container_for(record, run.path, runtime_of(run), here, arguments[1:], masks)
    values = assignments({"run": str(run.path), "scratch": "", **asdict(container)})
    script = (
        f'{(asset("slurm") / "container.sh").read_text()}\n{values}check_image || exit 1\nkeep_variables\n{action} "$@"'
    )
    return ["/bin/bash", "-c", script, "ibstack", role, *arguments]


def printable_command(run: RunDirectory, role: str, *arguments: str, binds: Sequence[str] = ()) -> list[str]:
    return _printed_by(role_command(run, role, *arguments, binds=binds, action="print_role"))


def container_command(run: RunDirectory) -> list[str]:
    """The words that go before a command, which then sees what the run's roles would."""
    return _printed_by(role_command(run, "", action="print_container"))


def _printed_by(command: Sequence[str]) -> list[str]:
    return os.fsdecode(subprocess.check_output(command, env=role_variables())).split("\0")[:-1]


def role_variables() -> dict[str, str]:
    """The environment in which to start a role_command."""
    return safe_from_scripts(without(os.environ, Owner.RUN))
