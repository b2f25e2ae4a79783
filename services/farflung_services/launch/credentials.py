"""The passwords, tokens and certificate that a fleet makes for itself."""

import secrets
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from string import Template
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

USERS = ("operator", "service", "learner")
CERTIFICATE, KEY = "FARFLUNG_TLS_CERTIFICATE", "FARFLUNG_TLS_KEY"
TOKENS = ("FARFLUNG_ADMIN_TOKEN", "FARFLUNG_VIEWER_TOKEN")


def password_of(user: str) -> str:
    return f"FARFLUNG_{user.upper()}_PASSWORD"


def generate() -> dict[str, str]:
    """As the variables of the services' job. Each is one line, since not every backend passes more."""
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Farflung fleet")]), datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    words = {name: secrets.token_hex(20) for name in (*map(password_of, USERS), *TOKENS)}
    return words | {CERTIFICATE: quote(certificate.public_bytes(pem), safe=""), KEY: quote(private, safe="")}


def redis_url(credentials: dict[str, str], user: str, address: str) -> str:
    """It trusts this one certificate and no authority. So the host's name, which comes later, does not matter."""
    trust = f"ssl_ca_data={credentials[CERTIFICATE]}&ssl_check_hostname=false"
    return f"rediss://{user}:{credentials[password_of(user)]}@{address}?{trust}"


def fingerprint(credentials: dict[str, str]) -> str:
    """As a browser shows it."""
    certificate = x509.load_pem_x509_certificate(unquote(credentials[CERTIFICATE]).encode())
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def redis_users(credentials: dict[str, str]) -> str:
    template = Template(files(__package__).joinpath("users.acl").read_text())
    return template.substitute({f"{user.upper()}_PASSWORD": credentials[password_of(user)] for user in USERS})
