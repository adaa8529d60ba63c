"""The agent's hold on a node's GPU workers, which dask-cuda starts and Dask's nannies keep running."""

import asyncio
import logging
import os
import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import natural_order
from ibstack.core.files import read_json
from ibstack.core.records import read_record
from ibstack.core.run.files import Failure, RunRecord
from ibstack.core.run.reasons import how_it_ended
from ibstack.core.settings import gpu_options
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.gpu.devices import Gpu
from ibstack.runtime.gpu.placement import place_gpu_workers
from ibstack.runtime.gpu.process import make_log_directory
from ibstack.runtime.messages import DEATH_SUFFIX, GpuReport, NodeUpdate, WorkerDeath
from ibstack.runtime.startup.network import Network

logger = logging.getLogger("ibstack.agent")
_CHECK_SECONDS = 0.5
_CLOSING_SECONDS = 5


class GpuSupervisor:
    """Takes the place of Supervisor on a GPU node."""

    def __init__(
        self,
        record: RunRecord,
        group: Group,
        node: str,
        gpus: Sequence[Gpu],
        network: Network,
        scheduler: str,
        scratch: Path,
    ):
        from ibstack.runtime.gpu.nanny import FAILURE_FILE, NodeLayout

        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reports = scratch / "gpu-workers"
        self._reports.mkdir()
        self._failure = self._reports / FAILURE_FILE
        self._process: subprocess.Popen[bytes] | None = None
        self._winding_down = False
        make_log_directory(gpu_options.log_directory(record.spec.gpu, record.workdir))

        placements = place_gpu_workers(
            gpus, network.policy, network.interface.name, os.sched_getaffinity(0), group.threads
        )
        self.notes = list(dict.fromkeys(placement.note for placement in placements if placement.note))
        self._layout = scratch / "layout.pickle"
        layout = NodeLayout(replace(record.spec, preload=record.preloads), placements, self._reports)
        self._layout.write_bytes(pickle.dumps(layout))
        self._arguments = gpu_options.worker_arguments(
            record.spec,
            scheduler=scheduler,
            host=network.interface.ip,
            node=node,
            gpus=len(gpus),
            memory=group.memory_per_worker,
            directory=scratch,
            workdir=record.workdir,
        )
        # The nannies' process has a context on the first GPU, and so that GPU's transports.
        self._variables = placements[0].variables | {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.device for gpu in gpus),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            # Python reports the semaphores of each worker that was killed, and then removes them.
            "PYTHONWARNINGS": ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"])),
        }

    def start(self) -> None:
        logger.info("Running dask cuda worker %s", shlex.join(self._arguments))
        command = [sys.executable, "-P", "-m", "ibstack.runtime.gpu.launcher", str(self._layout), *self._arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | self._variables)
        self._check()

    def _check(self) -> None:
        status = self._process.poll() if self._process else 0
        failure = read_record(self._failure, Failure)
        if self.finished.done():
            return
        if failure and not self._winding_down:
            self.finished.set_exception(IbstackError(failure.error, failure.hint))
        elif status is None:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
        elif status == 0 or self._winding_down:
            self.finished.set_result(None)
        else:
            self.finished.set_exception(
                IbstackError(f"dask-cuda {how_it_ended(status)}.", "its last lines are in the log.")
            )

    def _live_reports(self) -> list[GpuReport]:
        return [report for report in self._all_reports() if os.path.exists(f"/proc/{report.pid}")]

    def _all_reports(self) -> list[GpuReport]:
        files = sorted(self._reports.glob("*-*.json"), key=lambda file: natural_order(file.name))
        return list(filter(None, (read_record(file, GpuReport) for file in files)))

    def _new_deaths(self) -> Iterator[WorkerDeath]:
        for file in sorted(self._reports.glob(f"*{DEATH_SUFFIX}")):
            yield cast(WorkerDeath, read_json(file))
            file.unlink()

    def news(self) -> NodeUpdate:
        return {
            "restarts": sum(report.restarts for report in self._all_reports()),
            "gpu_workers": [report.status for report in self._live_reports()],
            "deaths": list(self._new_deaths()),
            "cpu_seconds": time.process_time(),
        }

    def wind_down(self) -> None:
        """The scheduler closes the workers. A signal now would close the nannies that they have yet to tell."""
        self._winding_down = True
        if not self._process:
            self._check()

    def close(self) -> None:
        """An orderly end takes the nannies' semaphores out of /dev/shm."""
        if not self._process:
            return
        for patience, end in (
            (_CLOSING_SECONDS * self._winding_down, self._process.terminate),
            (_CLOSING_SECONDS, self._process.kill),
        ):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            end()
