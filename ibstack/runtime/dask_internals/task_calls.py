"""A task as its user would have written it. Its key is mostly a hash."""

import re
import reprlib
from functools import partial
from typing import Any

from dask._task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import funcname

from ibstack.core.run.history import SWEEP_BATCH, SWEEP_INPUT

_LONGEST_CALL, _MOST_ARGUMENTS, _DEEPEST, _SHORT_BYTES = 200, 8, 3, 40
_HASH = re.compile(r"[0-9a-f]{12}")
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def describe_call(run_spec: object) -> str | None:
    if not isinstance(run_spec, Task):
        return None
    try:
        call = _describe(run_spec, 0)
    except Exception:  # from the repr of a user's object
        return None
    if isinstance(run_spec.key, str) and not _HASH.search(run_spec.key):  # The user has chosen it.
        call = f"{run_spec.key} = {call}"
    return " ".join(call.split())[:_LONGEST_CALL]


def _describe(part: Any, depth: int) -> str:
    if isinstance(part, DataNode):
        return _describe(part.value, depth)
    if isinstance(part, Alias | TaskRef):
        return f"<{part.target if isinstance(part, Alias) else part.key}>"
    if not isinstance(part, Task):
        shape = getattr(part, "shape", None)
        return f"<{type(part).__name__} {shape}>" if shape else _brief.repr(part)
    if depth > _DEEPEST:
        return "..."
    function, arguments, keywords = part.func, part.args, part.kwargs or {}
    if getattr(function, "__name__", "") == "_execute_subgraph":  # Tasks that Dask has fused: the last says most.
        return _describe(arguments[0][arguments[1]], depth)
    if arguments and isinstance(arguments[0], str) and arguments[0].startswith((SWEEP_INPUT, SWEEP_BATCH)):
        return arguments[0]
    if isinstance(function, partial):
        arguments, keywords = (*function.args, *arguments), function.keywords | keywords
    legible = [value for value in arguments[:_MOST_ARGUMENTS] if not _is_opaque(value)]
    words = [_describe(value, depth + 1) for value in legible]
    if container := getattr(part, "klass", None):
        return f"{container.__name__}({', '.join(words)})"
    words += [f"{name}={_describe(value, depth + 1)}" for name, value in list(keywords.items())[:_MOST_ARGUMENTS]]
    return f"{funcname(function)}({', '.join(words)})"


def _is_opaque(value: object) -> bool:
    return isinstance(value, bytes) and len(value) > _SHORT_BYTES
