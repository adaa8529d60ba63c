"""Dask's security, on the run's certificate."""

import ssl
from pathlib import Path
from typing import Any

from distributed.security import Security

from ibstack.comm.messages import POLICY_OPTION, BulkPolicy
from ibstack.comm.tls_streams import clear_errors_on_close


class RunSecurity(Security):
    """Loads the key once, where Dask's class would read it again in each worker and for each listener."""

    _contexts: dict[tuple[str, ssl.Purpose], ssl.SSLContext] = {}  # noqa: RUF012

    def __init__(self, key_file: Path, *, require_encryption: bool = True, policy: BulkPolicy | None = None):
        self._policy = policy
        clear_errors_on_close()
        pem = str(key_file)
        certificates = {f"tls_{role}_cert": pem for role in ("client", "scheduler", "worker")}
        keys = {f"tls_{role}_key": pem for role in ("client", "scheduler", "worker")}
        super().__init__(require_encryption=require_encryption, tls_ca_file=pem, **certificates, **keys)
        # A run's name, and so this path, can come back with another key.
        self._identity = key_file.read_text()
        self.get_connection_args("worker")
        self.get_listen_args("worker")

    def get_connection_args(self, role: str) -> dict[str, Any]:
        arguments: dict[str, Any] = super().get_connection_args(role)
        return arguments | {POLICY_OPTION: self._policy} if self._policy else arguments

    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> ssl.SSLContext:
        key = (self._identity, purpose)
        if key not in self._contexts:
            context = self._contexts[key] = super()._get_tls_context(tls, purpose)
            if purpose == ssl.Purpose.CLIENT_AUTH:
                context.num_tickets = 0  # Dask never resumes a session
        return self._contexts[key]
