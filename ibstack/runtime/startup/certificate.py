"""Makes the run's certificate, which only its owner can read. The image's Python does it: a user's may lack the package."""

import datetime
from pathlib import Path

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
