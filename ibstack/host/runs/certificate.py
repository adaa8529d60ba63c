"""Makes a run's certificate. The host does it, since the run's own Python may lack the package."""

import datetime
from pathlib import Path

from ibstack.core.files import write_text


def new_certificate() -> str:
    """With its private key, in PEM form."""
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
    return (certificate.public_bytes(pem) + secret).decode()


def write_certificate(path: Path) -> None:
    write_text(path, new_certificate())
