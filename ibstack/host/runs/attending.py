"""Commands in the image that can reach the host's Slurm: a Jupyter kernel, and any under `exec --no-run`."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.manifest import IMAGE_PYTHON
from ibstack.core.planning.image_fit import check_image
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory, all_runs, find_run, runs_index
from ibstack.core.run.files import NO_RUN, RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.host import relay
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.clients import client_command, client_environment, side_channels
from ibstack.host.container.mounts import check_sources
from ibstack.host.images.signing import trusted_image
from ibstack.host.runs import lifecycle
from ibstack.host.runs.preparation import gather_origin

_ON_THE_HOST = f'#!/bin/sh\nexec {IMAGE_PYTHON} -I -m {relay.__name__} python -m ibstack "$@"\n'


def is_kernel(command: Sequence[str]) -> bool:
    return list(command[:3]) == ["python", "-m", "ipykernel_launcher"]


def run_for_kernel(name: str | None) -> RunDirectory | None:
    """The named run, or else the only live one. One that ends with another program is not taken unasked."""
    lifecycle.sweep()
    try:
        asked = name or os.environ.get("IBSTACK_RUN")
        live = [run for run in ([find_run(asked)] if asked else all_runs()) if not run.ending()]
    except InputError:
        return None
    live = [run for run in live if asked or not (run.owned_file.exists() or run.is_stale(run.state()))]
    return live[0] if len(live) == 1 else None


def run_alone(spec: Spec, command: Sequence[str]) -> int:
    with _stand_in(spec) as run:
        return attend(run, command, NO_RUN)


def attend(run: RunDirectory, command: Sequence[str], place: str = "", binds: Sequence[str] = ()) -> int:
    """Returns the command's exit status, in a shell's terms."""
    # The runs that it will submit have to be seen from inside.
    folders = [runs_index(), *(Path(name).expanduser().absolute() for name in [run.record.spec.runs_dir] if name)]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    with relay.serving() as door, side_channels() as (told, descriptors):
        (door.parent / "ibstack").write_text(_ON_THE_HOST)  # The runtime puts its folder on PATH.
        (door.parent / "ibstack").chmod(0o700)
        binds = (*binds, *map(str, (*folders, door.parent)))
        words = client_command(run, command, place, binds, [*told, f"{relay.RELAY_VARIABLE}={door}"])
        process = subprocess.Popen(words, env=client_environment(), pass_fds=descriptors)
        # The terminal sends it to the command too. Were it ignored, the relay's children would ignore it as well.
        signal.signal(signal.SIGINT, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda caught, _: process.send_signal(caught))
        status = process.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _stand_in(spec: Spec) -> Iterator[RunDirectory]:
    """A run directory with a record and nothing else."""
    apptainer = Apptainer.find()
    image = trusted_image(spec, apptainer)
    check_image(spec, Site(), image.manifest)
    check_sources(spec, Path.cwd())
    if "python_env" not in image.manifest.setting_keys:
        raise InputError(
            f"image {spec.image} is too old for --no-run.", f"renew it: `ibstack build --from {spec.image}`."
        )
    with tempfile.TemporaryDirectory(prefix="ibstack-") as folder:
        run = RunDirectory(Path(folder))
        spec, origin = gather_origin(spec, run.path, apptainer, image, (), tried=False)
        folders, sources, _ = origin.environment
        record = RunRecord(
            "none", "", origin.user, origin.created, origin.image, origin.workdir, (), 0, {},
            spec=spec, env_folders=folders, source_folders=sources,
        )  # fmt: skip
        write_record(run.record_file, record)
        (run.path / "empty").mkdir()
        yield run
