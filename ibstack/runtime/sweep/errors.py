"""What a sweep raises when some of its inputs have failed."""

import reprlib
from typing import Any, NamedTuple

from ibstack.core.errors import IbstackError
from ibstack.core.units import plural

_FAILURES_SHOWN = 5
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def brief(value: object) -> str:
    return " ".join(_brief.repr(value).splitlines())[:300]


class Failure(NamedTuple):
    input: Any
    exception: BaseException


class SweepError(IbstackError):
    """An IbstackError: some inputs of a sweep failed, and the others have finished.

    `failures` holds a pair of `input` and `exception` for each, in the order of the inputs. `results` has a place for
    every input, with None for those that failed.
    """

    def __init__(self, failures: list[Failure], results: list[Any], hint: str = ""):
        lines = [f"{brief(item)}: {type(error).__name__}: {error}" for item, error in failures[:_FAILURES_SHOWN]]
        if len(failures) > _FAILURES_SHOWN:
            lines.append(f"and {len(failures) - _FAILURES_SHOWN:,} more")
        excerpt = "\n".join(" ".join(line.splitlines()) for line in lines)
        super().__init__(f"{len(failures):,} of {plural(len(results), 'input')} failed.", hint, excerpt=excerpt)
        self.failures, self.results = failures, results

    def __reduce__(self) -> tuple[Any, ...]:
        return SweepError, (self.failures, self.results, self.hint)
