"""The Dask configuration that every role of a run shares.

From the weakest: ibstack's defaults, the user's files and DASK_ variables, the run's security, and the `dask` setting.
"""

import logging
from functools import cache

import dask.config

from ibstack.core.fabric.ucx_policy import needs_rdma
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.dask_keys import LOGGING_KEYS, DaskConfig, dotted
from ibstack.core.settings.spec import Spec

RUN_KEY = "ibstack.run"
"""Holds the token of the run whose settings are in force."""
_TLS_ROLES = ("client", "scheduler", "worker")


@cache
def _users_keys() -> set[str]:
    return {key.replace("_", "-") for key in dotted(dask.config.collect())}


def defaults(spec: Spec) -> DaskConfig:
    """Dotted keys, for what the user has not configured."""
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
        # It only measures the event loop's delay. Dask's 50 ticks a second each wake a worker and take the GIL from its task.
        "distributed.admin.tick.interval": "200ms",
        "distributed.worker.use-file-locking": False,
        "distributed.diagnostics.nvml": spec.has_gpus,
    }
    return {key: value for key, value in config.items() if key not in _users_keys()}


def security(run: RunDirectory) -> DaskConfig:
    """It also undoes what the user has configured for other clusters."""
    spec = run.record.spec
    certificate = str(run.key_file) if spec.protocol.startswith("tls") else None
    config: DaskConfig = {
        "scheduler-address": None,
        "distributed.scheduler.contact-address": None,
        "distributed.comm.default-scheme": "tcp",
        "distributed.comm.require-encryption": bool(certificate),
        "distributed.comm.tls.ca-file": certificate,
        "distributed.comm.tls.ciphers": None,
        "distributed.comm.tls.max-version": None,
        **{f"distributed.comm.tls.{role}.cert": certificate for role in _TLS_ROLES},
        **{f"distributed.comm.tls.{role}.key": None for role in _TLS_ROLES},
    }
    if spec.dashboard_secret or spec.dashboard == "off":  # GPU workers have an HTTP server, with no secret.
        config["distributed.worker.http.routes"] = ["distributed.http.health"]
    return config


def settings(run: RunDirectory) -> DaskConfig:
    spec = run.record.spec
    config: DaskConfig = {RUN_KEY: run.record.token, "ibstack.require-rdma": needs_rdma(spec)}
    if spec.ucx.threshold:
        config["ibstack.threshold"] = spec.ucx.threshold
    return config | dotted(spec.dask)


def run_config(run: RunDirectory, spec: Spec | None = None) -> DaskConfig:
    return defaults(spec or run.current_spec()) | security(run) | settings(run)


def nested(config: DaskConfig) -> DaskConfig:
    """As Dask's files hold it."""
    tree: DaskConfig = {}
    dask.config.set(config, config=tree)
    return tree


def configure_job(run: RunDirectory) -> None:
    """Call before distributed is imported, which reads some keys once."""
    dask.config.set(run_config(run))
    import distributed  # noqa: F401

    # Thousands of routine lines would hide the few that matter, and each is a write to the shared disk.
    if not any(key.startswith(LOGGING_KEYS) for key in (*_users_keys(), *dotted(run.record.spec.dask))):
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.WARNING)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(dask.config.get("distributed.admin.log-format")))
    logging.getLogger("ibstack").addHandler(handler)
    logging.getLogger("ibstack").setLevel(logging.INFO)
