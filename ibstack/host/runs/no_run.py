"""`exec --no-run`: a command in the image, as a client would have it, with no scheduler."""

import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.planning.image_fit import check_image
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import NO_RUN, RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.container.clients import client_command, client_environment, side_channels
from ibstack.host.container.mounts import check_sources
from ibstack.host.images.signing import trusted_image
from ibstack.host.runs.preparation import gather_origin


def run_alone(spec: Spec, command: Sequence[str]) -> int:
    """Returns its exit status, in a shell's terms."""
    with _stand_in(spec) as run, side_channels() as (told, descriptors):
        words = client_command(run, command, NO_RUN, told=told)
        process = subprocess.Popen(words, env=client_environment(), pass_fds=descriptors)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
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
