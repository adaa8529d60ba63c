"""Inside a GPU worker's process."""

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Worker, WorkerPlugin
from distributed.core import Status
from distributed.protocol import to_serialize
from distributed.sizeof import safe_sizeof
from distributed.utils import import_term
from tornado.ioloop import PeriodicCallback
from zict import Buffer

from ibstack.comm import peer_memory
from ibstack.comm.gpu_transfer_check import why_not_gpu_memory
from ibstack.core.records import write_record
from ibstack.core.run.files import GpuWorker
from ibstack.core.settings.spec import Spec
from ibstack.core.units import format_size
from ibstack.runtime.dask_internals.metering import METRIC, count_traffic, read_meter
from ibstack.runtime.dask_internals.task_output import label_task_output
from ibstack.runtime.dask_internals.worker import device_memory_limit
from ibstack.runtime.gpu import comm
from ibstack.runtime.gpu.devices import Gpu, memory_of
from ibstack.runtime.messages import GpuReport
from ibstack.runtime.startup.preload import SetupPlugin, import_libraries, load_preloads

_REPORT_SECONDS = 3
_UNPLANNED = (
    "scheduler-remove-worker",
    "worker-handle-scheduler-connection-broken",
    "worker-heartbeat-error",
    "worker-heartbeat-missing",
)


def worker_class(spec: Spec) -> Any:
    return partial(_make_worker, spec.protocol, spec.gpu.worker_class)


def _make_worker(protocol: str, class_name: str | None, /, **options: Any) -> Any:
    """The first code of ours that runs once the process has its own variables, and before it has a comm."""
    if protocol == "ucx":
        comm.install()
    else:
        peer_memory.let_descendants_read(os.getppid())  # The parent has the nannies of all of the node's GPUs.
    base: Any = import_term(class_name) if class_name else Worker

    class RestartableWorker(base):
        def echo(self, data: Any = None) -> Any:
            """For `verify`. Left as it is, a list of arrays would go back pickled, and so through host memory."""
            return list(map(to_serialize, data)) if isinstance(data, list | tuple) else data

        async def close(self, *args: Any, **options: Any) -> Any:
            # Dask would close the nanny too, and the GPU would stand idle for the rest of the job.
            if options.get("reason") in _UNPLANNED and self.status != Status.closing_gracefully:
                options["nanny"] = False
            # A thread of Dask's can trip over its own closed queue as the process ends.
            logging.getLogger("distributed.nanny").addFilter(lambda line: "died unexpectedly" not in str(line.msg))
            return await super().close(*args, **options)

    return RestartableWorker(**options)


class GpuWorkerPlugin(WorkerPlugin):
    """Comes after dask-cuda's plugins, so the user's preloads find the context and the pool in place."""

    name = "ibstack-gpu"

    def __init__(self, spec: Spec, gpu: Gpu, reports: Path | None):
        self._spec, self._gpu, self._reports = spec, gpu, reports
        self.restarts = 0

    async def setup(self, worker: Any) -> None:
        why_host_memory(worker.address)  # On tls-ucx this is the trial.
        count_traffic(self._spec.protocol, has_rdma=":" in os.environ.get("UCX_NET_DEVICES", ""))
        worker.metrics[METRIC] = read_meter
        label_task_output(str(worker.name))
        import_libraries(self._spec.protocol, ())
        if setups := load_preloads(self._spec.preload):
            await worker.plugin_add(SetupPlugin(setups), catch_errors=False)
        if self._spec.gpu.log_spilling:
            _log_spilling(worker)
        if self._reports:
            report = partial(self._report, worker, self._reports / f"{worker.name}.json")
            worker.periodic_callbacks[self.name] = PeriodicCallback(report, _REPORT_SECONDS * 1000)
            report()

    def _report(self, worker: Any, file: Path) -> None:
        with suppress(OSError):  # a full scratch disk is no reason to fail
            write_record(file, GpuReport(os.getpid(), self.restarts, describe(worker, self._gpu)))


def _log_spilling(worker: Any) -> None:
    """dask-cuda's own log_spilling is an argument of LocalCUDACluster only, and does nothing there."""
    logger = logging.getLogger("ibstack.spilling")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())

    def log(source: str, target: str, key: object, value: object) -> None:
        logger.info(
            "Worker %s moved %s (%s) from %s to %s", worker.name, key, format_size(safe_sizeof(value)), source, target
        )

    for name, fast, slow in (("device_buffer", "GPU", "host"), ("host_buffer", "host", "disk")):
        if isinstance(buffer := getattr(worker.data, name, None), Buffer):  # with no limit it is a dict
            buffer.fast_to_slow_callbacks.append(partial(log, fast, slow))
            buffer.slow_to_fast_callbacks.append(partial(log, slow, fast))


def describe(worker: Any, gpu: Gpu) -> GpuWorker:
    used, total = memory_of(gpu)
    allocator, pool_size = _allocator()
    transports, devices = _ucx_settings(worker.address)
    return {
        "name": worker.name,
        "device": gpu.device,
        "model": gpu.model,
        "uuid": gpu.uuid,
        "memory_used": used,
        "memory_total": total,
        "device_memory_limit": device_memory_limit(worker),
        "allocator": allocator,
        "pool_size": pool_size,
        "ucx_tls": transports,
        "ucx_net_devices": devices,
        "sends_gpu_memory": not (reason := why_host_memory(worker.address)),
        "why_host_memory": reason,
    }


def why_host_memory(address: str) -> str:
    if (protocol := address.partition(":")[0]) == "tls-ucx":
        return why_not_gpu_memory()
    if protocol == "ucx":
        return "" if comm.moves_gpu_memory() else "UCX has no CUDA transport"
    return f"protocol {protocol} has no UCX"


def _allocator() -> tuple[list[str], int | None]:
    """RMM's chain of memory resources, outermost first."""
    import rmm

    chain = [rmm.mr.get_current_device_resource()]
    while (upstream := getattr(chain[-1], "upstream_mr", None)) is not None:
        chain.append(upstream)
    pools = (resource.pool_size() for resource in chain if isinstance(resource, rmm.mr.PoolMemoryResource))
    return [type(resource).__name__ for resource in chain], next(pools, None)


def _ucx_settings(address: str) -> tuple[str | None, str | None]:
    if address.startswith("ucx:"):
        import ucxx

        config = ucxx.get_config()
        return config["TLS"], config["NET_DEVICES"]
    return os.environ.get("UCX_TLS"), os.environ.get("UCX_NET_DEVICES")
