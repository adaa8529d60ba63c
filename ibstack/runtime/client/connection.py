"""`ibstack.connect()`."""

from __future__ import annotations

import logging
import os
import socket
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ucx_policy import needs_rdma
from ibstack.core.run.directory import RunDirectory, find_run
from ibstack.core.run.files import RunState
from ibstack.core.run.versions import check_versions
from ibstack.core.run.waiting import wait_for_state
from ibstack.core.settings.spec import Spec
from ibstack.core.units import parse_duration
from ibstack.runtime.gpu.process import has_gpu, initialize
from ibstack.runtime.startup.dask_settings import run_config
from ibstack.runtime.startup.environment import raise_limits
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import preflight

if TYPE_CHECKING:
    from distributed import Client, Security

_REACH_SECONDS = 10
_PRELOAD = "ibstack.runtime.client.preload"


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
    record = directory.record
    check_versions(record)
    seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
    state = prepare(directory, record.spec.startup_timeout if seconds is None else seconds, wait=wait)

    import dask.config
    from distributed import Client

    dask.config.set(run_config(directory))
    initialize(record.spec, gpu=has_gpu(record.spec))
    security = enrol(directory, state)
    try:
        with dask.config.set(
            {"distributed.client.preload": client_preloads(dask.config.get("distributed.client.preload"))}
        ):
            return Client(state.address, **({"security": security} | client_options))
    except OSError as error:
        raise _unreachable(directory, state, error) from error


def enrol(run: RunDirectory, state: RunState) -> Security:
    """Makes the run known to the client's preload, and gives its certificate."""
    from ibstack.runtime.client import preload
    from ibstack.runtime.dask_internals.security import RunSecurity

    preload.runs[state.address] = run
    logging.getLogger("distributed.preloading").addFilter(_is_not_about_our_preload)
    return RunSecurity(run.key_file, require_encryption=run.record.spec.protocol.startswith("tls"))


def _is_not_about_our_preload(line: logging.LogRecord) -> bool:
    return _PRELOAD not in line.getMessage()


def client_preloads(others: str | list[str] | None) -> list[str]:
    return list(dict.fromkeys([_PRELOAD, *([others] if isinstance(others, str) else others or [])]))


def prepare(run: RunDirectory, timeout: float | None, *, wait: bool) -> RunState:
    """Wait for the run, see that it can be reached, and give this process its network policy."""
    state = wait_for_state(run, timeout, ready=wait)
    host, port = state.control
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except OSError as error:
        raise _unreachable(run, state, error) from error
    raise_limits()
    try:
        network = own_network(run.current_spec(), "clients", host)
        preflight(network)
    except IbstackError as error:
        hint = f"{error.hint} To keep only this client off RDMA, set IBSTACK_RDMA=off." * (
            not needs_rdma(run.record.spec)
        )
        raise IbstackError(f"this client on {socket.gethostname()}: {error.message}", hint or error.hint) from error
    network.apply(gpu=has_gpu(run.record.spec))
    return state


def own_network(spec: Spec, role: str, scheduler_ip: str = "") -> Network:
    if role == "clients" and os.environ.get("IBSTACK_RDMA") == "off" and not needs_rdma(spec):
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
