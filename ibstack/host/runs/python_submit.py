"""A run that a Python program asks for: read, planned and launched on the host, though the program is in a container."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.records import decode, encode
from ibstack.core.settings.spec import NO_IMAGE, Spec
from ibstack.host import relay
from ibstack.host.environments.location import is_environment
from ibstack.host.environments.trial import needs_the_host
from ibstack.host.images import lookup
from ibstack.host.runs import lifecycle
from ibstack.host.runs.launch import launch
from ibstack.host.runs.owner_watch import watch_owner
from ibstack.host.runs.preparation import prepare
from ibstack.host.settings import layers


@dataclass(frozen=True)
class SubmitRequest:
    """A kernel sends it to the host through the relay."""

    settings: dict[str, Any]
    config: str | None = None
    profile: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    """Settings that any file beats."""
    unset: tuple[str, ...] = ()
    """Keys that no file may set."""
    owner: int = 0
    """The process with which the run ends."""
    caller: dict[str, Any] | None = None
    """For SLURMCluster, the settings that stand for the calling Python. Which of them count depends on the image."""


@dataclass(frozen=True)
class SubmitResult:
    path: str = ""
    notes: tuple[str, ...] = ()
    error: str = ""
    hint: str = ""
    excerpt: str = ""
    is_bad_input: bool = False


def place(order: SubmitRequest) -> SubmitResult:
    if not relay.is_available():
        return _place_here(order)
    question = json.dumps(encode(order), default=_as_plain_value)
    answer = subprocess.run(
        relay.on_host(["python", "-m", __name__]), input=question, stdout=subprocess.PIPE, text=True
    )
    if answer.returncode:
        raise IbstackError("the host's ibstack could not submit the run.", "see the log of the Jupyter server.")
    receipt = decode(SubmitResult, json.loads(answer.stdout))
    if receipt.error:
        raise (InputError if receipt.is_bad_input else IbstackError)(receipt.error, receipt.hint, None, receipt.excerpt)
    if not os.path.isdir(receipt.path):
        subprocess.run(relay.on_host(["python", "-m", "ibstack", "stop", receipt.path]), stdout=subprocess.DEVNULL)
        raise InputError(
            f"this container cannot see {Path(receipt.path).parent}, where the run would be kept.",
            "add that folder to `bind` in ibstack.yaml, and restart the kernel.",
        )
    return receipt


def _as_plain_value(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else str(value)


def _place_here(order: SubmitRequest) -> SubmitResult:
    spec = _load(order, order.settings).spec if order.caller is None else spec_for_caller(order, order.caller)
    notes: tuple[str, ...] = ()
    if order.caller is not None and _is_frozen_in_image(spec):
        notes = (f"{spec.python_env} cannot run in place, so workers have it as it was frozen in image {spec.image}.",)
        spec = replace(spec, python_env=None)
    submission = prepare(spec)
    lifecycle.cancel_leftover_jobs()
    run = launch(submission)
    if order.owner:
        watch_owner(run, order.owner)
    return SubmitResult(str(run.path), (*notes, *submission.notes))


def _load(order: SubmitRequest, settings: dict[str, Any], **defaults: Any) -> layers.Settings:
    config = Path(order.config) if order.config else None
    return layers.load(settings, config, order.profile, defaults=order.defaults | defaults, unset=order.unset)


def spec_for_caller(order: SubmitRequest, caller: dict[str, Any]) -> Spec:
    """As under dask-jobqueue there is no image, unless the settings speak of one."""
    named = _load(order, layers.merge_settings({"image": caller.get("image")}, order.settings))
    spec = named.spec
    wants_image = "image" in named.origins or spec.bind or spec.contain or spec.copy_image or spec.trusted_keys
    if not (wants_image and spec.has_image):
        # The node has the caller's Python and folders already, and the prologue may add to its search paths.
        kept = {key: value for key, value in caller.items() if key not in ("image", "bind", "env")}
        if kept.get("python_env") == sys.prefix:  # Else the caller is a kernel, on another environment.
            kept["python_env"] = ""
        return _load(order, layers.merge_settings(kept, order.settings), image=NO_IMAGE).spec
    if lookup.is_foreign(spec):
        caller = {key: value for key, value in caller.items() if key not in ("bind", "env")} | {"python_env": ""}
    return _load(order, layers.merge_settings(caller, order.settings)).spec


def _is_frozen_in_image(spec: Spec) -> bool:
    """Whether python_env cannot run in the image, and the image was built from it."""
    if not (spec.has_image and spec.python_env and is_environment(Path(spec.python_env))):
        return False
    image = lookup.try_resolve(spec.image, lookup.search_path(spec))
    is_built_from_it = image and f"from-env {Path(spec.python_env).name}" in image.manifest.additions
    return bool(is_built_from_it and needs_the_host(spec.python_env))


def _serve_a_container() -> None:
    order = decode(SubmitRequest, json.load(sys.stdin))
    try:
        receipt = _place_here(order)
    except IbstackError as error:
        is_bad_input = isinstance(error, InputError)
        receipt = SubmitResult(error=error.message, hint=error.hint, excerpt=error.excerpt, is_bad_input=is_bad_input)
    json.dump(encode(receipt), sys.stdout)


if __name__ == "__main__":
    _serve_a_container()
