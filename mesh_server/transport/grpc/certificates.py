"""Makes new credentials."""

import datetime
import secrets

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mesh_server.transport.grpc.credentials import SERVER_NAME, Credentials

_VALID_FOR = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM


def new_credentials() -> Credentials:
    """Return a random token, and a certificate whose authority's key is then thrown away."""
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"{SERVER_NAME} authority {secrets.token_hex(4)}")
    authority = _draft(issuer, issuer, signer).add_extension(x509.BasicConstraints(True, 0), True)
    names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)])
    certificate = _draft(_name(SERVER_NAME), issuer, key).add_extension(names, False)
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Credentials(
        token=secrets.token_urlsafe(32),
        authority=authority.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode(),
        certificate=certificate.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode(),
        key=private.decode(),
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - _CLOCK_SKEW).replace(tzinfo=None),
        not_valid_after=(now + _VALID_FOR).replace(tzinfo=None),
    )
