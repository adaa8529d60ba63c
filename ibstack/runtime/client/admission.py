"""Lets a plain Client join a run by a cluster object or by the scheduler's address alone.

Unlike connect(), it leaves the process's Dask configuration much as it is: the program may have other clusters.
"""

import os
from collections.abc import Mapping

import dask.config
from distributed import Security
from distributed.comm.registry import backends
from distributed.utils import import_term

from ibstack.comm.backend import TlsUcxBackend
from ibstack.core.fabric.ucx_policy import needs_rdma
from ibstack.core.manifest import MANIFEST_FILE
from ibstack.core.run.directory import RunDirectory, all_runs
from ibstack.core.run.files import RunState
from ibstack.core.run.versions import check_versions
from ibstack.runtime.client.connection import client_preloads, enrol, prepare
from ibstack.runtime.gpu.process import has_gpu, initialize
from ibstack.runtime.startup.dask_settings import run_config

_PRELOAD_KEY = "distributed.client.preload"
_admitted: dict[str, Security] = {}
"""By the runs' tokens."""


def admit(run: RunDirectory, state: RunState) -> Security:
    run.raise_if_ended()
    record, spec = run.record, run.record.spec
    if record.token not in _admitted:
        check_versions(record)
        # Outside an image there is no UCX, or one that may not match the workers'. Only gathers and scatters would use it.
        in_line = not (MANIFEST_FILE.exists() or needs_rdma(spec) or spec.protocol == "ucx")
        if not in_line:
            prepare(run, None, wait=False)
            initialize(spec, gpu=has_gpu(spec))
        own = {key: value for key, value in run_config(run).items() if key.startswith("ibstack.")}
        dask.config.set(own | {"ibstack.in-line": in_line})
        backends.setdefault("tls-ucx", TlsUcxBackend())
        _admitted[record.token] = enrol(run, state)
    dask.config.set({_PRELOAD_KEY: client_preloads(dask.config.get(_PRELOAD_KEY))})
    return _admitted[record.token]


def security_for(asked: Mapping[str, str]) -> Security | None:
    """Dask's distributed.client.security-loader. Processes of any version name it, so it keeps its name."""
    for run in reversed(all_runs()):
        if not run.end_file.exists() and (state := run.state()) and state.address == asked["address"]:
            return admit(run, state)
    earlier = os.environ.get("IBSTACK_NEXT_SECURITY_LOADER")
    return import_term(earlier)(asked) if earlier else None
