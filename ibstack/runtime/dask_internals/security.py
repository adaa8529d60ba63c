"""The run's certificate: made by the scheduler, and readable by the run's owner alone."""

import datetime
import ssl
from pathlib import Path
from typing import Any

from distributed.security import Security

from ibstack.comm.tls_streams import clear_errors_on_close
from ibstack.core.files import write_text


def write_certificate(path: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # An elliptic curve key makes the scheduler's side of a handshake far cheaper than RSA.
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ibstack")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # clocks differ between nodes
        not_valid_after=now + datetime.timedelta(days=400),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_text(path, (certificate.public_bytes(pem) + secret).decode())


class RunSecurity(Security):
    """Loads the key once, where Dask's class would read it again in each worker and for each listener."""

    _contexts: dict[tuple[str, ssl.Purpose], ssl.SSLContext] = {}  # noqa: RUF012

    def __init__(self, key_file: Path, *, require_encryption: bool = True):
        clear_errors_on_close()
        pem = str(key_file)
        certificates = {f"tls_{role}_cert": pem for role in ("client", "scheduler", "worker")}
        keys = {f"tls_{role}_key": pem for role in ("client", "scheduler", "worker")}
        super().__init__(require_encryption=require_encryption, tls_ca_file=pem, **certificates, **keys)
        # A run's name, and so this path, can come back with another key.
        self._identity = key_file.read_text()
        self.get_connection_args("worker")
        self.get_listen_args("worker")

    def _get_tls_context(self, tls: dict[str, Any], purpose: ssl.Purpose) -> ssl.SSLContext:
        key = (self._identity, purpose)
        if key not in self._contexts:
            context = self._contexts[key] = super()._get_tls_context(tls, purpose)
            if purpose == ssl.Purpose.CLIENT_AUTH:
                context.num_tickets = 0  # Dask never resumes a session
        return self._contexts[key]
