"""An earlier run's settings, for `--like`."""

from dataclasses import replace
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory, find_run
from ibstack.core.settings.schema import value_of
from ibstack.core.settings.spec import KEYS, Spec
from ibstack.host.images.integrity import stamp_of
from ibstack.host.settings.layers import Layer

# With GPUs, these have other defaults.
_ALWAYS = ("image", "workers")


def settings_of(name: str, *, needs_image: bool) -> Layer:
    run = find_run(name)
    record, state = run.record, run.state()
    spec = replace(record.asked or record.spec, name=None, image=record.image)
    spec = replace(spec, dashboard_secret=spec.dashboard_secret is not False)  # A stored run may have null.
    if spec.gpus_per_node and spec.protocol == "ucx" and record.versions.get("ibstack", "0.1.0") == "0.1.0":
        spec = replace(spec, protocol=Spec.protocol)  # That version chose ucx unasked.
    if spec.starts_empty:  # Only a program can ask for that.
        spec = replace(spec, workers=max(state.grown_to if state else 0, 1))
    if needs_image and spec.has_image:
        check_image(run)
    values = {path: value_of(spec, path) for path in KEYS if not path.startswith("build.")}
    kept = (path for path, value in values.items() if value != KEYS[path].default or path in _ALWAYS)
    return {path: (values[path], f"run {run.name}") for path in kept if values[path] or path != "workers" or spec.adapt}


def check_image(run: RunDirectory) -> None:
    """In a store, the path holds its hash. Any other file could have been replaced."""
    image, then = Path(run.record.image), run.record.image_stamp
    if not image.exists() or (then and image.parent.name != "sha256" and stamp_of(image) != then):
        raise InputError(
            f"the image of run {run.name}, {image}, has {'changed' if image.exists() else 'gone'}.",
            "name the one to use with --image.",
        )
