"""The one way in which a client joins a run, whether by connect(), by a cluster object or by an address alone."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ucx_policy import needs_rdma
from ibstack.core.libraries import offer_spare_ucx
from ibstack.core.manifest import is_in_image
from ibstack.core.run.directory import RunDirectory, all_runs, find_run, open_run
from ibstack.core.run.files import RunRecord, RunState
from ibstack.core.run.security_loader import NEXT_LOADER, install_security_loader
from ibstack.core.run.versions import check_versions
from ibstack.core.run.waiting import wait_for_state
from ibstack.core.settings.dask_keys import DaskConfig
from ibstack.core.settings.spec import Spec
from ibstack.core.units import parse_duration
from ibstack.runtime.gpu.process import has_gpu, initialize
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import preflight

if TYPE_CHECKING:
    from distributed import Client, Security

_REACH_SECONDS = 10
_PRELOAD, _PRELOAD_KEY = "ibstack.runtime.client.preload", "distributed.client.preload"
_JOINED = "IBSTACK_JOINED"
_joined: dict[str, Security] = {}
"""By the runs' tokens."""


def connect(
    run: str | os.PathLike[str] | None = None,
    *,
    timeout: float | str | None = None,
    wait: bool = True,
    **client_options: Any,
) -> Client:
    """Connect to a run, on its UCX policy and Dask configuration, and return a plain Client.

    `run` is a name or a run directory; the default is IBSTACK_RUN, else the only live run. The call waits
    until the run is ready, or with `wait=False` only for its scheduler. `timeout` is in seconds or like "2h",
    and defaults to the run's startup_timeout. Other arguments go to `distributed.Client`.
    """
    directory = find_run(run)
    check_versions(directory.record)
    seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
    state = wait_for_state(directory, directory.record.spec.startup_timeout if seconds is None else seconds, ready=wait)
    security = join(directory, state)

    from distributed import Client

    try:
        return Client(state.address, **({"security": security} | client_options))
    except OSError as error:
        raise _unreachable(directory, state, error) from error


def security_for(asked: Mapping[str, str]) -> Security | None:
    """Dask's security loader: a Client that has only an address calls it."""
    own = [open_run(Path(path)) for path in [os.environ.get("IBSTACK_RUN", "")] if "/" in path and os.path.isdir(path)]
    for run in (*own, *reversed(all_runs())):
        if not run.end_file.exists() and (state := run.state()) and state.address == asked["address"]:
            return join(run, state)

    from distributed.utils import import_term

    earlier = os.environ.get(NEXT_LOADER)
    return import_term(earlier)(asked) if earlier else None


def join(run: RunDirectory, state: RunState) -> Security:
    """Makes this process fit to be a client of the run, and gives the certificate that its Client needs."""
    run.raise_if_ended()
    if run.record.token not in _joined:
        check_versions(run.record)
        prepare_network(run, state)
        _joined[run.record.token] = _prepare_dask(run, state)

    import dask.config

    others = dask.config.get(_PRELOAD_KEY) or []
    preloads = [_PRELOAD, *([others] if isinstance(others, str) else others)]
    dask.config.set({_PRELOAD_KEY: list(dict.fromkeys(preloads))})
    install_security_loader()
    return _joined[run.record.token]


def prepare_network(run: RunDirectory, state: RunState) -> None:
    """Sees that the run can be reached, and sets the UCX variables. Children on this host need not do it again."""
    spec, (host, port), done = run.record.spec, state.control, f"{run.record.token} {socket.gethostname()}"
    if os.environ.get(_JOINED) == done:
        return
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except OSError as error:
        raise _unreachable(run, state, error) from error
    if not _uses_ucx(run.record):
        return
    offer_spare_ucx(run.record.spare_ucx)
    raise_limits()
    try:
        network = own_network(run.current_spec(), "clients", host)
        preflight(network)
    except IbstackError as error:
        hint = error.hint
        if not needs_rdma(spec):
            hint += " To keep only this client off RDMA, set IBSTACK_RDMA=off."
        raise IbstackError(f"this client on {socket.gethostname()}: {error.message}", hint) from error
    # UCX reads one set of variables for the whole process, so a run with no RDMA must not take it from an earlier one.
    if network.policy.ports or not _joined:
        network.apply(gpu=has_gpu(spec))
    os.environ[_JOINED] = done


def _uses_ucx(record: RunRecord) -> bool:
    """Outside the run's image there is no UCX, or one that may not match. Only gathers and scatters would use it."""
    return is_in_image() or not record.has_ibstack_image or needs_rdma(record.spec) or record.spec.protocol == "ucx"


def _prepare_dask(run: RunDirectory, state: RunState) -> Security:
    """The run's security stays out of Dask's configuration, since the program may have other clusters."""
    import dask.config
    from distributed.comm.registry import backends

    from ibstack.comm.backend import TlsUcxBackend
    from ibstack.comm.messages import BulkPolicy
    from ibstack.runtime.client import preload
    from ibstack.runtime.dask_internals.dashboard_links import add_secret_to_run_links
    from ibstack.runtime.dask_internals.security import RunSecurity
    from ibstack.runtime.startup import dask_settings

    spec = run.current_spec()
    # Under `ibstack exec` it has been configured from the start, and the script's own changes since are to stay.
    if dask.config.get(dask_settings.RUN_KEY, None) != run.record.token:
        dask.config.update_defaults(dask_settings.nested(_for_clients(dask_settings.defaults(spec))))
        dask.config.set(_for_clients(dask_settings.settings(run)))
    if _uses_ucx(run.record):
        initialize(spec, gpu=has_gpu(spec))
    backends.setdefault("tls-ucx", TlsUcxBackend())
    preload.runs[state.address] = run
    add_secret_to_run_links(state)
    _hide_preload_from_log()
    policy = BulkPolicy(_uses_ucx(run.record) and not _stays_off_rdma(spec), needs_rdma(spec), spec.ucx.threshold)
    return RunSecurity(run.key_file, require_encryption=spec.protocol.startswith("tls"), policy=policy)


def _for_clients(config: DaskConfig) -> DaskConfig:
    """The keys of other roles would only reach the program's other clusters."""
    others = ("distributed.nanny.", "distributed.scheduler.", "distributed.worker.", "ibstack.require-rdma")
    return {key: value for key, value in config.items() if not key.startswith(others)}


@cache
def _hide_preload_from_log() -> None:
    logging.getLogger("distributed.preloading").addFilter(lambda line: _PRELOAD not in line.getMessage())


def _stays_off_rdma(spec: Spec) -> bool:
    return os.environ.get("IBSTACK_RDMA") == "off" and not needs_rdma(spec)


def own_network(spec: Spec, role: str, scheduler_ip: str = "") -> Network:
    if role == "clients" and _stays_off_rdma(spec):
        spec = replace(spec, rdma="off")
    return Network.resolve(spec, role, scheduler_ip)


def _unreachable(run: RunDirectory, state: RunState, error: OSError) -> IbstackError:
    if ending := run.ending():
        return run.error_for(ending)
    if isinstance(error, ConnectionRefusedError):
        hint = "it has probably died: `ibstack status` says what became of it."
    else:
        hint = "some sites close the compute network to login nodes: run the client as a job, `ibstack run --detach`."
    message = f"cannot reach the scheduler of run {run.name} at {state.address} from {socket.gethostname()}"
    return IbstackError(f"{message}: {error}.", hint)
