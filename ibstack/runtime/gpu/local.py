"""A LocalCUDACluster on a run's settings."""

import inspect
import os
import secrets
import warnings
from typing import Any

from ibstack.core.errors import InputError
from ibstack.core.fabric.ports import discover_ports
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.planning.image_fit import check_options
from ibstack.core.settings import gpu_options
from ibstack.core.settings.dask_keys import dotted
from ibstack.core.settings.spec import UNAUTHENTICATED, Spec
from ibstack.runtime.gpu import process
from ibstack.runtime.gpu.devices import claim_gpus, offered_options
from ibstack.runtime.gpu.placement import place_gpu_workers
from ibstack.runtime.gpu.process import make_log_directory
from ibstack.runtime.startup.environment import ignore_ucx_files, raise_limits, set_ucx_variables

_INTERFACE, _HOST = "lo", "127.0.0.1"


def start_cluster(spec: Spec) -> Any:
    gpus = claim_gpus(spec.gpus_per_node or 1)
    check_options(spec.gpu, offered_options(), "the installed dask-cuda")
    arguments = cluster_arguments(spec)
    make_log_directory(gpu_options.log_directory(spec.gpu, os.getcwd()))
    if spec.protocol in UNAUTHENTICATED:
        warnings.warn(f"protocol {spec.protocol} has no authentication; tls-ucx has.", stacklevel=3)

    policy = UcxPolicy.resolve(spec, discover_ports())
    placements = place_gpu_workers(gpus, policy, _INTERFACE, os.sched_getaffinity(0), spec.threads)
    raise_limits()
    os.environ.update(spec.env)
    set_ucx_variables(placements[0].variables)
    if spec.uses_ucx:
        ignore_ucx_files()

    import dask.config
    from dask_cuda import LocalCUDACluster

    from ibstack.runtime.dask_internals.dashboard_guard import guarded_scheduler_options
    from ibstack.runtime.dask_internals.dashboard_links import add_secret_to_links
    from ibstack.runtime.gpu.nanny import GpuNanny, NodeLayout

    # With no dashboard, Dask still serves its other pages.
    secret = secrets.token_hex(16) if spec.dashboard_secret or spec.dashboard == "off" else ""
    if secret:  # Workers have an HTTP server too.
        dask.config.set({"distributed.worker.http.routes": ["distributed.http.health"]})
    dask.config.set(dotted(spec.dask))
    process.initialize(spec, gpu=True)
    cluster = LocalCUDACluster(
        CUDA_VISIBLE_DEVICES=[gpu.device for gpu in gpus],
        protocol=spec.protocol,
        host=_HOST,
        security=spec.protocol not in UNAUTHENTICATED or None,
        dashboard_address=_dashboard_address(spec.dashboard),
        scheduler_kwargs=guarded_scheduler_options(secret) if secret else {},
        threads_per_worker=spec.threads,
        memory_limit=spec.memory_per_worker or "auto",
        resources=gpu_options.resources(spec),
        worker_class=GpuNanny,
        layout=NodeLayout(spec, placements),
        **arguments,
    )
    # dask-cuda would return a cluster without the workers that failed.
    if failure := next((nanny.failure for nanny in cluster.workers.values() if nanny.failure), None):
        cluster.close()
        raise failure
    add_secret_to_links(_HOST, cluster.scheduler.http_server.port, secret)
    return cluster


def _dashboard_address(wanted: str) -> str | None:
    if wanted == "off":
        return None
    return _HOST + wanted if wanted.startswith(":") else wanted


def cluster_arguments(spec: Spec) -> dict[str, Any]:
    """Read back from the workers' command line by dask-cuda's own parser, so that the two cannot drift apart."""
    import click
    from dask_cuda import LocalCUDACluster
    from dask_cuda.cli import worker

    try:
        context = worker.make_context("dask cuda worker", gpu_options.setting_options(spec.gpu, os.getcwd()))
    except click.UsageError as error:
        raise InputError(f"dask-cuda: {error.format_message()}", "correct gpu.options.") from None
    given = {
        name.replace("enable_jit", "jit"): value
        for name, value in context.params.items()
        if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        and name not in ("worker_class", "preload_argv")  # the nanny sees to the first
    }
    if unknown := given.keys() - inspect.signature(LocalCUDACluster).parameters.keys():
        raise InputError(f"gpu.options: a local cluster has no --{min(unknown).replace('_', '-')}.", "remove it.")
    return given
