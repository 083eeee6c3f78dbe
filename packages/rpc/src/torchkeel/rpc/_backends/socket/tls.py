"""TLS 1.3 for TCP connections, with a certificate at both ends.

Unless the user brings certificates, the shared key vouches for them: every worker derives the same
authority from it, and with that signs a certificate for a private key of its own. Which worker is
at the other end is then shown by the `handshake`, whose proofs cover the listener's certificate.
"""

from __future__ import annotations

import contextlib
import datetime
import hmac
import secrets
import ssl
import tempfile
from dataclasses import dataclass
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from torchkeel.rpc._backends.socket.settings import Settings
from torchkeel.rpc._errors import InitError

_PEM = serialization.Encoding.PEM
_AUTHORITY = "torchkeel.rpc authority"


@dataclass(frozen=True, slots=True)
class Tls:
    server: ssl.SSLContext
    client: ssl.SSLContext
    certificate: bytes


def load(settings: Settings, key: bytes) -> Tls | None:
    if not settings.encrypts:
        return None
    if settings.certificate is None:
        return _from_key(key)
    try:
        return _contexts(settings.certificate, settings.private_key, cafile=settings.authority)
    except OSError as error:
        raise InitError(
            f"TLS: cannot use the certificate {settings.certificate} with the authority "
            f"{settings.authority}: {error}; give PEM files, with a certificate for both server "
            "and client use"
        ) from None


def _from_key(key: bytes) -> Tls:
    authority = Ed25519PrivateKey.from_private_bytes(hmac.digest(key, b"tls authority", "sha256"))
    own, password = Ed25519PrivateKey.generate(), secrets.token_hex(32)
    # `ssl` reads a private key only from a file, so it lies there briefly, and encrypted.
    encryption = serialization.BestAvailableEncryption(password.encode())
    with tempfile.NamedTemporaryFile(prefix="torchkeel-rpc-") as file:
        file.write(own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
        file.write(_certify("torchkeel.rpc worker", own, authority))
        file.flush()
        trusted = _certify(_AUTHORITY, authority, authority).decode()
        return _contexts(file.name, None, password, cadata=trusted)


def _certify(name: str, subject: Ed25519PrivateKey, authority: Ed25519PrivateKey) -> bytes:
    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    builder = (
        x509.CertificateBuilder()
        .subject_name(named(name))
        .issuer_name(named(_AUTHORITY))
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        # It is valid for as long as the key is, whatever the hosts' clocks say.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.BasicConstraints(subject is authority, None), critical=True)
    )
    return builder.sign(authority, None).public_bytes(_PEM)


def _contexts(certificate: Any, private_key: Any, password: str = "", **trusted: Any) -> Tls:
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (server, client):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(certificate, private_key, password)
        context.load_verify_locations(**trusted)
    server.num_tickets = 0
    return Tls(server, client, _self_test(server, client))


def _self_test(server: ssl.SSLContext, client: ssl.SSLContext) -> bytes:
    """Shake hands with ourselves, so that a bad certificate fails the start. Returns it."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert(binary_form=True) or b""
