"""Describes what programs can lean on in whichever ibstack is imported. As a script it prints that as JSON."""

import dataclasses
import inspect
import json
import re

import typer

import ibstack
from ibstack.cli.main import app
from ibstack.core.settings.spec import KEYS


def verbs(command, path="ibstack"):
    flags, arguments = {}, []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            arguments.append({"name": parameter.name, "required": parameter.required, "count": parameter.nargs})
        else:
            takes = "nothing" if parameter.is_flag else "values" if parameter.multiple else "a value"
            flags |= dict.fromkeys((*parameter.opts, *parameter.secondary_opts), takes)
    yield path, {"flags": flags, "arguments": arguments}
    for name, child in getattr(command, "commands", {}).items():
        yield from verbs(child, f"{path} {name}")


def parameters(function):
    return {
        p.name: {"kind": p.kind.name, "default": "required" if p.default is p.empty else repr(p.default)}
        | ({"position": position} if p.kind == p.POSITIONAL_OR_KEYWORD else {})
        for position, p in enumerate(inspect.signature(function).parameters.values())
    }


def members(cls):
    public = {name: value for name, value in vars(cls).items() if re.fullmatch(r"[a-z]\w*|__(enter|exit)__", name)}
    found = {name: parameters(getattr(cls, name)) if inspect.isroutine(v) else {} for name, v in public.items()}
    fields = {field.name: {} for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    return fields | found | {"__init__": parameters(cls.__init__), "bases": {base.__name__: {} for base in cls.__mro__}}


def export(value):
    return members(value) if inspect.isclass(value) else parameters(value) if callable(value) else {}


def surface():
    described = {
        "verbs": dict(verbs(typer.main.get_command(app))),
        "settings": {
            path: {"default": key.default, "takes": dict.fromkeys(key.kind.name.split(" | "), True)}
            for path, key in KEYS.items()
        },
        "python": {name: export(getattr(ibstack, name)) for name in ibstack.__all__},
        "exit statuses": {error.__name__: error.exit_status for error in (ibstack.IbstackError, ibstack.InputError)},
    }
    return json.loads(json.dumps(described))


def lost(released, current, path=""):
    """What `current` lacks of `released`, or has changed. Mappings may have gained keys."""
    if isinstance(released, dict) and isinstance(current, dict):
        gone = [f"{path}/{key} is gone" for key in released if key not in current]
        kept = (key for key in released if key in current)
        return gone + [loss for key in kept for loss in lost(released[key], current[key], f"{path}/{key}")]
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        return [
            loss for n, pair in enumerate(zip(released, current, strict=True)) for loss in lost(*pair, f"{path}/{n}")
        ]
    if (released, current) == ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"):
        return []
    return [] if released == current else [f"{path} was {released!r}, and is {current!r}"]


def fields(value):
    """JSON with its keys alone. A list is known by its first item."""
    if isinstance(value, dict):
        return {key: fields(item) for key, item in value.items()}
    return fields(value[0]) if isinstance(value, list) and value else {}


if __name__ == "__main__":
    print(json.dumps(surface()))
