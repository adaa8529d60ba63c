"""Whether an image can serve a run."""

from __future__ import annotations

import platform
import re
from contextlib import suppress

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.planning.image_fit import check_image
from ibstack.core.run.directory import RUN_FORMAT
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.commands import slurm_command
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.images import integrity, lookup
from ibstack.host.images.signing import check_signature
from ibstack.host.images.store import Image
from ibstack.host.slurm.adapter import Slurm


def image_for_run(spec: Spec, apptainer: Apptainer) -> Image:
    image = lookup.resolve(spec.image, lookup.search_path(spec))
    manifest = image.manifest
    if image.path.is_file():
        integrity.check(image.path)
    if spec.trusted_keys:
        check_signature(image.path, spec.trusted_keys, apptainer)
    if manifest.architecture not in (nodes := _node_architectures(spec.slurm)):
        raise InputError(
            f"image {spec.image} is for {manifest.architecture}, and the nodes are {' or '.join(sorted(nodes))}.",
            "build it on a node of that kind, as with `srun ibstack build`, or choose another --partition.",
        )
    if RUN_FORMAT not in manifest.run_formats:
        raise InputError(
            f"image {spec.image} reads run formats {list(manifest.run_formats)}, and this ibstack writes {RUN_FORMAT}.",
            "rebuild it with `ibstack build`, or use the ibstack that built it.",
        )
    if reason := manifest.unavailable_protocols.get(spec.protocol):
        raise InputError(f"image {spec.image} cannot run protocol {spec.protocol}: {reason}.", "use tls-ucx.")
    check_image(spec, manifest)
    return image


def _node_architectures(settings: SlurmSettings) -> set[str]:
    """Those of the workers' partition, which may differ from this host's. Where Slurm does not say, this host's."""
    adapter, found = Slurm(settings), set()
    with suppress(IbstackError):
        query = slurm_command(settings.info_command, ["--all", "--noheader", "--format=%P %N"])
        rows = [line.split() for line in adapter.call(query, timeout=10).splitlines()]
        wanted = (
            settings.partition.split(",")
            if settings.partition
            else [row[0].rstrip("*") for row in rows if "*" in row[0]]
        )
        if nodes := ",".join(row[1] for row in rows if row[1:] and row[0].rstrip("*") in wanted):
            query = slurm_command(settings.control_command, ["--oneliner", "show", "node", nodes])
            found = set(re.findall(r"\bArch=(\w+)", adapter.call(query, timeout=10)))
    return found or {platform.machine()}
