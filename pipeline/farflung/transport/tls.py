"""What is wrong with a server's certificate. Clients pass OpenSSL's verdict on only as text."""

from typing import NamedTuple


class CertificateFault(NamedTuple):
    cause: str
    remedy: str
    """Empty for an unknown authority, which each client is told about in its own way."""


def certificate_fault(message: str) -> CertificateFault | None:
    if "address mismatch" in message or "Hostname mismatch" in message or "doesn't match" in message:
        return CertificateFault("is for another host", "use a name that it lists, or issue one for this name")
    if "certificate has expired" in message or "certificate is not yet valid" in message:
        return CertificateFault("is out of date", "renew it, and check this machine's clock")
    if "CERTIFICATE_VERIFY_FAILED" in message:
        return CertificateFault("is not trusted", "")
    return None
