"""The agent's hold on a node's GPU workers, which dask-cuda starts and Dask's nannies keep running."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ibstack.core import gpu_options
from ibstack.core.errors import IbstackError
from ibstack.core.fabric import natural_order
from ibstack.core.files import read_json
from ibstack.core.jobs import Group
from ibstack.core.rundir import RunRecord
from ibstack.core.units import plural
from ibstack.runtime.gpu.devices import Gpu, visible_gpus
from ibstack.runtime.gpu.seats import assign_seats
from ibstack.runtime.network import Network

logger = logging.getLogger("ibstack.agent")
_CHECK_SECONDS = 0.5
_CLOSING_SECONDS = 5


def claim_gpus(workers: int) -> list[Gpu]:
    """One for each worker. A job that has its node to itself may have been given more."""
    gpus = visible_gpus()
    if len(gpus) < workers:
        raise IbstackError(
            f"the job has {plural(len(gpus), 'GPU')} for {plural(workers, 'worker')}.",
            "ask Slurm for one GPU a worker: check the GPU options in slurm.options and slurm.omit.",
        )
    return gpus[:workers]


class GpuSupervisor:
    """To AgentLink it is what Supervisor is on a CPU node."""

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
        from ibstack.runtime.gpu.nanny import FAILURE_FILE, Seating

        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reports = scratch / "gpu-workers"
        self._reports.mkdir()
        self._failure = self._reports / FAILURE_FILE
        self._process: subprocess.Popen[bytes] | None = None
        self._winding_down = False
        self.env: dict[str, str] = {}
        make_log_directory(gpu_options.log_directory(record.spec.gpu, record.workdir))

        seats = assign_seats(gpus, network.policy, network.interface.name, os.sched_getaffinity(0), group.threads)
        self.notes = list(dict.fromkeys(seat.note for seat in seats if seat.note))
        self._seating = scratch / "seating.pickle"
        self._seating.write_bytes(pickle.dumps(Seating(record.spec, seats, self._reports)))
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
        self._variables = seats[0].variables | {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.device for gpu in gpus),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            # Python reports the semaphores of each worker that was killed, and then removes them.
            "PYTHONWARNINGS": ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"])),
        }

    def start(self) -> None:
        logger.info("Running dask cuda worker %s", shlex.join(self._arguments))
        command = [sys.executable, "-P", "-m", "ibstack.runtime.gpu.launcher", str(self._seating), *self._arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | self._variables)
        self._check()

    def _check(self) -> None:
        status = self._process.poll() if self._process else 0
        failure = read_json(self._failure)
        if self.finished.done():
            return
        if failure and not self._winding_down:
            self.finished.set_exception(IbstackError(failure["error"], failure["hint"]))
        elif status is None:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
        elif status == 0 or self._winding_down:
            self.finished.set_result(None)
        else:
            how = f"died of signal {-status}" if status < 0 else f"exited with status {status}"
            self.finished.set_exception(IbstackError(f"dask-cuda {how}.", "its last lines are in the log."))

    def _live_reports(self) -> list[dict[str, Any]]:
        return [report for report in self._all_reports() if os.path.exists(f"/proc/{report['pid']}")]

    def _all_reports(self) -> list[dict[str, Any]]:
        files = sorted(self._reports.glob("*-*.json"), key=lambda file: natural_order(file.name))
        return list(filter(None, map(read_json, files)))

    def news(self) -> dict[str, Any]:
        return {
            "restarts": sum(report["restarts"] for report in self._all_reports()),
            "gpu_workers": [report["status"] for report in self._live_reports()],
        }

    def restart(self, names: Collection[str] | None = None) -> None:
        """Their nannies start them again."""
        for report in self._live_reports():
            if names is None or report["status"]["name"] in names:
                with suppress(ProcessLookupError):
                    os.kill(report["pid"], signal.SIGKILL)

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


def make_log_directory(path: Path | None) -> None:
    try:
        if path:
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise IbstackError(
            f"cannot make gpu.rmm_log_directory, {path}: {error.strerror}.",
            "choose a folder of yours, or add it to bind.",
        ) from None
