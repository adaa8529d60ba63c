"""The image's %test. UCX drops a module that does not load without a word, so each is loaded here."""

import logging
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.metadata import version

from ibstack.core.manifest import own_manifest
from ibstack.runtime.startup import ucx_library

_PACKAGES = ("bokeh", "cryptography", "dask.dataframe", "distributed", "numpy", "pandas", "pyarrow")
_RUNTIME = (
    "ibstack.comm.backend",
    *(f"ibstack.runtime.{name}" for name in ("agent.__main__", "agent.worker", "client.joining", "scheduler.__main__")),
)


def stack_problems() -> Iterator[str]:
    if not ucx_library.version_at_least(1, 16):
        yield f"UCX {ucx_library.version()} is too old: ibstack needs 1.16 or later"
    for module in ucx_library.VERBS_MODULES:
        # Before 1.18, mlx5 is part of the ib module.
        if module == "ib_mlx5" and not ucx_library.version_at_least(1, 18):
            continue
        try:
            ucx_library.load_module(module)
        except OSError as error:
            yield f"UCX's {module} module does not load: {error}"
    try:
        ucx_library.load_provider("mlx5")
    except OSError as error:
        yield f"the mlx5 provider of libibverbs does not load: {error}"


def python_problems() -> Iterator[str]:
    has_ucxx = "ucx" not in own_manifest().unavailable_protocols
    for package in _PACKAGES + _RUNTIME + (("ucxx", "distributed_ucxx") if has_ucxx else ()):
        try:
            import_module(package)
        except Exception as error:
            yield f"{package} does not import: {error!r}"
            return
    try:
        _compute()
    except Exception as error:
        yield f"Dask cannot compute or serialise a data frame: {error!r}"
        return
    from ibstack.runtime.dask_internals.compatibility import incompatibilities
    from ibstack.runtime.scheduler.server import RunScheduler

    logging.disable(logging.INFO)
    yield from (
        f"ibstack does not fit Dask {version('distributed')}: {misfit}" for misfit in incompatibilities(RunScheduler)
    )


def _compute() -> None:
    """With no cluster: a login node is no place for an open port."""
    from distributed.protocol import dumps, loads, to_serialize

    frame = import_module("dask.dataframe").from_dict({"key": ["a", "b", "a"], "value": [1, 2, 3]}, npartitions=2)
    sums = frame.groupby("key").sum().compute(scheduler="sync")
    if loads(dumps({"data": to_serialize(sums)}))["data"]["value"].to_dict() != {"a": 4, "b": 2}:
        raise ArithmeticError("the result is wrong")


def problems() -> Iterator[str]:
    try:
        of_the_stack = list(stack_problems())
    except OSError as error:
        of_the_stack = [f"UCX does not load: {error}"]
    # Python's packages would only fail for the same reason.
    yield from of_the_stack or python_problems()
    yield from ucx_library.mixed_stacks()


def report(found: list[str], all_is_well: Callable[[], str]) -> int:
    """Returns the exit status. The good news is worked out only if nothing is broken."""
    for problem in found:
        print(f"ERROR: {problem}", file=sys.stderr)
    if not found:
        print(all_is_well())
    return bool(found)


def main() -> int:
    return report(
        list(problems()), lambda: f"UCX {ucx_library.version()} loads with {', '.join(ucx_library.modules())}"
    )


if __name__ == "__main__":
    sys.exit(main())
