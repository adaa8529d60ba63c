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
from ibstack.core.settings.spec import Spec
from ibstack.host import relay
from ibstack.host.container.apptainer import Apptainer
from ibstack.host.environments.location import find_environment
from ibstack.host.environments.trial import check_files
from ibstack.host.images.signing import trusted_image
from ibstack.host.runs import lifecycle
from ibstack.host.runs.launch import launch
from ibstack.host.runs.owner_watch import watch_owner
from ibstack.host.runs.preparation import prepare
from ibstack.host.settings import layers


@dataclass(frozen=True)
class Order:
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
    may_run_frozen: bool = False
    """If python_env cannot run in place, an image that was built from it serves."""


@dataclass(frozen=True)
class Receipt:
    path: str = ""
    notes: tuple[str, ...] = ()
    error: str = ""
    hint: str = ""
    excerpt: str = ""
    is_bad_input: bool = False


def place(order: Order) -> Receipt:
    if not relay.is_there():
        return _place_here(order)
    question = json.dumps(encode(order), default=_as_plain_value)
    answer = subprocess.run(
        relay.on_host(["python", "-m", __name__]), input=question, stdout=subprocess.PIPE, text=True
    )
    if answer.returncode:
        raise IbstackError("the host's ibstack could not submit the run.", "see the log of the Jupyter server.")
    receipt = decode(Receipt, json.loads(answer.stdout))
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


def _place_here(order: Order) -> Receipt:
    config = Path(order.config) if order.config else None
    spec = layers.load(order.settings, config, order.profile, defaults=order.defaults, unset=order.unset).spec
    notes: tuple[str, ...] = ()
    if order.may_run_frozen and spec.python_env and _must_run_frozen(spec, spec.python_env):
        notes = (f"{spec.python_env} cannot run in place, so workers have it as it was frozen in image {spec.image}.",)
        spec = replace(spec, python_env=None)
    submission = prepare(spec)
    lifecycle.sweep()
    run = launch(submission)
    if order.owner:
        watch_owner(run, order.owner)
    return Receipt(str(run.path), (*notes, *submission.notes))


def _must_run_frozen(spec: Spec, python_env: str) -> bool:
    environment = find_environment(python_env)
    try:
        check_files(environment, spec)
    except InputError as obstacle:
        try:
            additions = trusted_image(spec, Apptainer.find()).manifest.additions
        except InputError:
            additions = ()
        if f"from-env {environment.prefix.name}" in additions:
            return True
        hint = obstacle.hint.replace("; then leave python_env out", ", which is then used")
        raise InputError(obstacle.message, hint.replace("--protocol tls", 'protocol="tls"')) from None
    return False


def _serve_a_container() -> None:
    order = decode(Order, json.load(sys.stdin))
    try:
        receipt = _place_here(order)
    except IbstackError as error:
        is_bad_input = isinstance(error, InputError)
        receipt = Receipt(error=error.message, hint=error.hint, excerpt=error.excerpt, is_bad_input=is_bad_input)
    json.dump(encode(receipt), sys.stdout)


if __name__ == "__main__":
    _serve_a_container()
