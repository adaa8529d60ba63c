"""Dask's scheduler, made to admit and close thousands of workers cheaply."""

from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, versions
from distributed.core import Status

from ibstack.runtime.dask_internals.patches import add_worker_with_one_comparison


class ScalableScheduler(Scheduler):
    add_worker = add_worker_with_one_comparison()
    closing_reason = ""
    _first_versions: Mapping[str, Any] | None = None

    def compare_versions(self, theirs: Any) -> dict[str, str]:
        """The run's workers share an image, so the first one's packages stand for them all."""
        if self._first_versions and theirs.get("packages") == self._first_versions.get("packages"):
            return {"warning": "", "error": ""}
        self._first_versions = self._first_versions or theirs
        known: Any = {"first": self._first_versions}
        return dict(versions.error_message(versions.get_versions(), known, theirs, source_name="Worker"))

    async def close(self, timeout: float | None = None, reason: str = "client") -> None:
        self.closing_reason = self.closing_reason or reason
        await super().close(timeout, reason)

    async def remove_worker(self, address: str, *, stimulus_id: str, expected: bool = False, close: bool = True) -> Any:
        if self.status == Status.closing:
            return "OK"  # Telling every other worker of each departure is quadratic, and now of no use.
        return await super().remove_worker(address, stimulus_id=stimulus_id, expected=expected, close=close)
