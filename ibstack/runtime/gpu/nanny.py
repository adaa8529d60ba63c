"""dask-cuda's nanny, with what dask-cuda cannot know: Slurm's cores, and each GPU's own RDMA port."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from distributed import Nanny
from distributed.core import Status

from ibstack.core.errors import IbstackError
from ibstack.core.files import write_json, write_json_once
from ibstack.core.records import encode
from ibstack.core.run.files import Failure
from ibstack.core.run.reasons import how_it_ended
from ibstack.core.settings.spec import Spec
from ibstack.runtime.dask_internals.worker import last_ended_for_memory
from ibstack.runtime.gpu.placement import GpuPlacement
from ibstack.runtime.gpu.worker import GpuWorkerPlugin, worker_class
from ibstack.runtime.messages import DEATH_SUFFIX, WorkerDeath

logger = logging.getLogger("ibstack.agent")
FAILURE_FILE = "failure.json"
_FAILED_STARTS = 3


@dataclass(frozen=True)
class NodeLayout:
    spec: Spec
    placements: Sequence[GpuPlacement]
    reports: Path | None = None
    """Where workers describe themselves for the node's agent."""


def record_failure(reports: Path, error: IbstackError) -> None:
    write_json_once(reports / FAILURE_FILE, encode(Failure.of(error)))


class GpuNanny(Nanny):
    def __init__(self, *args: Any, layout: NodeLayout, env: dict[str, str], plugins: Any, **options: Any):
        from dask_cuda.plugins import CPUAffinity

        spec = layout.spec
        device = env["CUDA_VISIBLE_DEVICES"].partition(",")[0]
        placement = next(placement for placement in layout.placements if placement.gpu.device == device)
        self._reports = layout.reports
        self._plugin = GpuWorkerPlugin(spec, placement.gpu, layout.reports)
        self._starts = self._failed_starts = 0
        self._was_asked_to_end = False
        self.failure: IbstackError | None = None
        others = [plugin for plugin in plugins if not isinstance(plugin, CPUAffinity)]
        options["worker_class"] = worker_class(spec)
        options.update(env=env | placement.variables, plugins=(CPUAffinity(placement.cpus), *others, self._plugin))
        super().__init__(*args, **options)
        self._last_ended = last_ended_for_memory(self)
        # In a local cluster the workers would inherit the client's small pool.
        self.config: Any = dask.config.merge(self.config, {"distributed-ucxx": {"rmm": {"pool-size": None}}})

    async def instantiate(self) -> Status:
        self._plugin.restarts = self._starts
        self._starts += 1
        self._was_asked_to_end = False
        try:
            status = await super().instantiate()
        except Exception as error:
            self._note_failed_start(root_cause(error))
            raise
        if status == Status.running:
            self._failed_starts = 0
        else:
            self._note_failed_start("its process died")
        return status

    async def kill(self, *args: Any, **options: Any) -> None:
        """A restart kills a worker that is slow to close, which is no death to report."""
        self._was_asked_to_end = True
        await super().kill(*args, **options)

    async def _on_worker_exit(self, exitcode: int) -> None:
        """Dask logs how the process ended only among its routine lines."""
        was_ended, self._last_ended = last_ended_for_memory(self) != self._last_ended, last_ended_for_memory(self)
        if exitcode and self.status == Status.running and not self._was_asked_to_end:
            cause = "was killed because it came too near its memory limit" if was_ended else how_it_ended(exitcode)
            logger.warning("GPU worker %s %s.", self.name, cause)
            memory = int(self.memory_manager.memory_limit or 1) * was_ended
            death: WorkerDeath = {
                "time": time.time(),
                "name": str(self.name),
                "cause": cause,
                "memory": memory,
                "tasks": [],
            }
            with suppress(OSError):
                if self._reports:
                    write_json(self._reports / f"{time.time_ns()}{DEATH_SUFFIX}", death)
        await super()._on_worker_exit(exitcode)

    def _note_failed_start(self, why: str) -> None:
        """Gives up after a few failed starts, where Dask would try again for ever."""
        self._failed_starts += 1
        hint = "check the gpu and preload settings, and whether another process holds the GPU's memory."
        self.failure = IbstackError(f"GPU worker {self.name} could not start: {why}.", hint)
        if self._reports and (self._starts == 1 or self._failed_starts >= _FAILED_STARTS):
            record_failure(self._reports, self.failure)


def root_cause(error: BaseException) -> str:
    """Dask wraps what went wrong in "Worker failed to start"."""
    while error.__cause__ and not isinstance(error, IbstackError):
        error = error.__cause__
    return (error.message if isinstance(error, IbstackError) else f"{type(error).__name__}: {error}").rstrip(". ")
