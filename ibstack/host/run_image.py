"""Whether an image can serve a run."""

from __future__ import annotations

from ibstack.core.errors import InputError
from ibstack.core.rundir import RUN_FORMAT
from ibstack.core.settings.spec import Spec
from ibstack.host.apptainer import Apptainer
from ibstack.host.images import store


def image_for_run(spec: Spec, apptainer: Apptainer) -> store.Image:
    image = store.resolve(spec.image, spec, apptainer)
    manifest = image.manifest
    if RUN_FORMAT not in manifest.run_formats:
        raise InputError(
            f"image {spec.image} reads run formats {list(manifest.run_formats)}, and this ibstack writes {RUN_FORMAT}.",
            "rebuild it with `ibstack build`, or use the ibstack that built it.",
        )
    if reason := manifest.unavailable_protocols.get(spec.protocol):
        raise InputError(f"image {spec.image} cannot run protocol {spec.protocol}: {reason}.", "use tls-ucx.")
    return image
