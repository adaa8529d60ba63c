"""From the keywords of Dask's Scheduler to settings."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ibstack.core.errors import InputError
from ibstack.host.settings.jobqueue import Conversion
from ibstack.host.settings.layers import merge_settings

_DASK_KEYS = ("allowed_failures", "idle_timeout", "preload", "preload_argv", "worker_ttl")


def read_scheduler_options(
    given: Mapping[str, Any], workers_protocol: str | None, workers_interface: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The settings, and what is lost. Protocol and interface are each one setting for both roles."""
    options = {name: value for name, value in given.items() if name != "scheduler_file"}  # The cluster writes that.
    settings, lost = _protocol(options.pop("protocol", None), workers_protocol, options.pop("security", None))
    host, _, port = str(options.pop("host", None) or "").rpartition("/")[2].partition(":")
    if port:
        options.setdefault("port", port)
    roles = {"workers": workers_interface, "scheduler": options.pop("interface", None)}
    if host not in ("", "0.0.0.0"):
        roles["scheduler"] = f"{_address_of(host)}/32"
    elif options.get("contact_address") and not roles["scheduler"]:
        roles["scheduler"] = _interface_behind(str(options["contact_address"]))
    if any(roles.values()):
        settings["interface"] = workers_interface if roles["scheduler"] == workers_interface else roles
    for name in _DASK_KEYS:
        if (value := options.pop(name, None)) is not None:
            if name.startswith("preload") and isinstance(value, str | os.PathLike):
                value = [str(value)]
            settings.setdefault("dask", {})[f"distributed.scheduler.{name.replace('_', '-')}"] = value
    if options.pop("dashboard", None) is False or options.get("dashboard_address", "") is None:
        settings["dashboard"] = "off"
    # Only plain values have a counterpart. The others, such as plugins, are lost by name.
    plain = {name: value if isinstance(value, str | int | None) else str(value) for name, value in options.items()}
    conversion = Conversion({"scheduler_options": plain}, has_packaged_defaults=False)
    conversion.convert()
    return merge_settings(conversion.settings, settings), lost + conversion.lost


def _protocol(of_scheduler: str | None, of_workers: str | None, security: Any) -> tuple[dict[str, Any], list[str]]:
    protocol, lost = of_scheduler or of_workers or ("tls" if security else ""), []
    if of_workers and of_workers.removesuffix("://") != protocol.removesuffix("://"):
        lost.append(f"the workers' protocol {of_workers}: scheduler and workers both use {protocol}.")
    if security is False and not protocol:
        lost.append('security=False: authentication stays on, unless you give protocol="tcp".')
    elif security and security is not True:
        lost.append("security: each run makes a certificate of its own, which `cluster.security` holds.")
    return {"protocol": protocol} if protocol else {}, lost


def _interface_behind(contact_address: str) -> str | None:
    """Dask's scheduler would listen on every address. ibstack's listens on one, which has to be where the nodes call."""
    host = contact_address.rpartition("/")[2].partition(":")[0]
    for name in (host, socket.gethostname()):  # If that is another host, it forwards to this one's usual address.
        with suppress(OSError, UnicodeError), socket.socket() as probe:
            probe.bind((name, 0))
            address = probe.getsockname()[0]
            if name == host or not address.startswith("127."):
                return f"{address}/32"
    return None


def _address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"host: {host} has no address.", "leave it out, or give `interface`.") from error
