"""The lab's throwaway keys, and kubeconfigs that trust them."""

import base64
import json
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from slipway_operator.lab.settings import Home


def write_keys(home: Home) -> None:
    """One authority, a certificate for every loopback server and one for clients, and the key that signs tokens."""
    authority, server, client, signer = (ec.generate_private_key(ec.SECP256R1()) for _ in range(4))
    for name, key in (("server", server), ("client", client), ("service-accounts", signer)):
        (home.pki / f"{name}.key").write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost")])
    _certify(home, "ca", authority, authority, [x509.BasicConstraints(ca=True, path_length=0), signs_certificates])
    _certify(home, "server", server, authority, [loopback])
    _certify(home, "client", client, authority, [])
    (home.pki / "tokens.csv").write_text(f"{home.settings.admin_token},lab-admin,lab-admin,system:masters\n")


def _certify(
    home: Home,
    name: str,
    key: ec.EllipticCurvePrivateKey,
    authority: ec.EllipticCurvePrivateKey,
    extensions: list[x509.ExtensionType],
) -> None:
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN=slipway-lab-{name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=slipway-lab-ca"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=not isinstance(extension, x509.SubjectAlternativeName))
    certificate = builder.sign(authority, hashes.SHA256())
    (home.pki / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def write_kubeconfig(home: Home, user: str, token: str, *, proxy: bool = False) -> Path:
    """The file stands alone, so its text also works from inside a Secret."""
    cluster = {
        "server": home.api_url(proxy=proxy),
        "certificate-authority-data": base64.b64encode((home.pki / "ca.crt").read_bytes()).decode(),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "slipway-lab", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "slipway-lab", "context": {"cluster": "slipway-lab", "user": user}}],
        "current-context": "slipway-lab",
    }
    path = home.kubeconfig(user)
    path.write_text(json.dumps(config, indent=2))
    path.chmod(0o600)
    return path
