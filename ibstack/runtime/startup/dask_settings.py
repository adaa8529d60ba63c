"""The Dask configuration that every role of a run shares."""

import logging

from ibstack.core.fabric.ucx_policy import needs_rdma
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.dask_keys import LOGGING_KEYS, DaskConfig, dotted
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup.environment import without_home


def run_config(run: RunDirectory, spec: Spec | None = None) -> DaskConfig:
    """Dotted keys. The user's own come last, and win."""
    spec = spec or run.current_spec()
    size = spec.most_workers
    config: DaskConfig = {
        # Thousands of workers that start together keep the scheduler busy for a while.
        "distributed.comm.timeouts.connect": f"{30 + size // 50}s",
        "distributed.comm.timeouts.tcp": f"{60 + size // 50}s",
        "distributed.comm.socket-backlog": min(max(2048, 2 * size), 65535),
        # Each refresh lists every worker.
        "distributed.client.scheduler-info-interval": f"{2 + size // 100}s",
        "distributed.worker.profile.enabled": False,
        # Each worker would search the shared file system for its optional module, which then polls.
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.worker.use-file-locking": False,
        "distributed.diagnostics.nvml": bool(spec.gpus_per_node),
        "ibstack.require-rdma": needs_rdma(spec),
        "ibstack.in-line": False,
    }
    if spec.dashboard_secret or spec.dashboard == "off":  # GPU workers have an HTTP server, with no secret.
        config["distributed.worker.http.routes"] = ["distributed.http.health"]
    if spec.ucx.threshold:
        config["ibstack.threshold"] = spec.ucx.threshold
    if spec.protocol in ("tls", "tls-ucx"):
        config |= {"distributed.comm.require-encryption": True, "distributed.comm.tls.ca-file": str(run.key_file)}
        config |= {f"distributed.comm.tls.{role}.cert": str(run.key_file) for role in ("client", "scheduler", "worker")}
    return config | dotted(spec.dask)


def has_own_logging(spec: Spec) -> bool:
    return any(key.startswith(LOGGING_KEYS) for key in dotted(spec.dask))


def configure_job(run: RunDirectory) -> None:
    """Call before distributed is imported, which reads some keys once."""
    with without_home():  # Dask fixes its search path, with ~/.config/dask, at import.
        import dask.config

    dask.config.set(run_config(run))
    import distributed  # noqa: F401

    # Thousands of routine lines would hide the few that matter, and each is a write to the shared disk.
    if not has_own_logging(run.record.spec):
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.WARNING)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(dask.config.get("distributed.admin.log-format")))
    logging.getLogger("ibstack").addHandler(handler)
    logging.getLogger("ibstack").setLevel(logging.INFO)


def nested_config(run: RunDirectory, spec: Spec | None = None) -> DaskConfig:
    """As dask.yaml holds it."""
    import dask.config

    nested: DaskConfig = {}
    dask.config.set(run_config(run, spec), config=nested)
    return nested
