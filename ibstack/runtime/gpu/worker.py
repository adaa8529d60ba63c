"""Inside a GPU worker's process."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Worker, WorkerPlugin
from distributed.utils import import_term
from tornado.ioloop import PeriodicCallback

from ibstack.core.files import write_json
from ibstack.core.settings.spec import Spec
from ibstack.runtime.gpu.devices import Gpu, memory_of
from ibstack.runtime.gpu.process import use_gpu_comms
from ibstack.runtime.preload import SetupPlugin, preload

_REPORT_SECONDS = 3


def worker_class(spec: Spec) -> Any:
    return partial(_make_worker, spec.protocol, spec.gpu.worker_class)


def _make_worker(protocol: str, class_name: str | None, /, **options: Any) -> Any:
    """The first code of ours that runs once the process has its own variables, and before it has a comm."""
    if protocol == "ucx":
        use_gpu_comms()
    return (import_term(class_name) if class_name else Worker)(**options)


class GpuWorkerPlugin(WorkerPlugin):
    """Comes after dask-cuda's plugins, so the user's preloads find the context and the pool in place."""

    name = "ibstack-gpu"

    def __init__(self, spec: Spec, gpu: Gpu, reports: Path | None):
        self._spec, self._gpu, self._reports = spec, gpu, reports
        self.restarts = 0

    async def setup(self, worker: Any) -> None:
        if setups := preload(self._spec.protocol, self._spec.preload):
            await worker.plugin_add(SetupPlugin(setups), catch_errors=False)
        if self._spec.gpu.log_spilling:
            _show_spilling(worker)
        if self._reports:
            report = partial(self._report, worker, self._reports / f"{worker.name}.json")
            worker.periodic_callbacks[self.name] = PeriodicCallback(report, _REPORT_SECONDS * 1000)
            report()

    def _report(self, worker: Any, file: Path) -> None:
        report = {"pid": os.getpid(), "restarts": self.restarts, "status": describe(worker, self._gpu)}
        with suppress(OSError):  # a full scratch disk is no reason to fail
            write_json(file, report)


def _show_spilling(worker: Any) -> None:
    """dask-cuda logs it among Dask's routine lines, which a run hides."""
    logger = logging.getLogger("ibstack.spilling")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    for buffer in (getattr(worker.data, name, None) for name in ("device_buffer", "host_buffer")):
        if buffer is not None and hasattr(buffer, "set_address"):
            buffer.set_address(worker.address)
            buffer.logger = logger


def describe(worker: Any, gpu: Gpu) -> dict[str, Any]:
    """An entry of `gpu_workers` in `ibstack status --json`: what holds now, not what was asked for."""
    used, total = memory_of(gpu)
    allocator, pool_size = _allocator()
    spill_at = getattr(getattr(worker.data, "device_buffer", None), "n", None)
    return {
        "name": worker.name,
        "device": gpu.device,
        "model": gpu.model,
        "uuid": gpu.uuid,
        "memory_used": used,
        "memory_total": total,
        "device_memory_limit": getattr(worker.data, "device_memory_limit", spill_at),
        "allocator": allocator,
        "pool_size": pool_size,
        **_ucx_settings(worker.address),
    }


def _allocator() -> tuple[list[str], int | None]:
    """RMM's chain of memory resources, outermost first."""
    import rmm

    chain = [rmm.mr.get_current_device_resource()]
    while (upstream := getattr(chain[-1], "upstream_mr", None)) is not None:
        chain.append(upstream)
    pools = (resource.pool_size() for resource in chain if isinstance(resource, rmm.mr.PoolMemoryResource))
    return [type(resource).__name__ for resource in chain], next(pools, None)


def _ucx_settings(address: str) -> dict[str, str | None]:
    if address.startswith("ucx:"):
        import ucxx

        config = ucxx.get_config()
        return {"ucx_tls": config["TLS"], "ucx_net_devices": config["NET_DEVICES"]}
    return {"ucx_tls": os.environ.get("UCX_TLS"), "ucx_net_devices": os.environ.get("UCX_NET_DEVICES")}
