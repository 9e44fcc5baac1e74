"""The kubelet's TLS bootstrap: it trades kubeadm's token for a client certificate."""

import asyncio
import base64
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from slipway_operator.core.kinds import Kind
from slipway_operator.core.objects import dig, name_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment

_REQUEST = Kind(
    api_version="certificates.k8s.io/v1",
    name="CertificateSigningRequest",
    plural="certificatesigningrequests",
    namespaced=False,
)
_CERTIFICATE = Path("/var/lib/kubelet/pki/kubelet-client-current.pem")


async def bootstrap(node: str, bootstrap_kubeconfig: Path, kubeconfig: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{node},O=system:nodes")
    request = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(key, hashes.SHA256())
    spec = {
        "request": base64.b64encode(request.public_bytes(Encoding.PEM)).decode(),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    }
    async with Kube(from_environment(str(bootstrap_kubeconfig))) as kube:
        asked = await kube.create(_REQUEST, _REQUEST.new("") | {"metadata": {"generateName": "csr-"}, "spec": spec})
        while not (issued := dig(await kube.get(_REQUEST, name_of(asked)), "status", "certificate")):  # noqa: ASYNC110
            await asyncio.sleep(0.25)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    _write(base64.b64decode(issued) + private, bootstrap_kubeconfig, kubeconfig)


def _write(certificate_and_key: bytes, bootstrap_kubeconfig: Path, kubeconfig: Path) -> None:
    _CERTIFICATE.parent.mkdir(exist_ok=True)
    _CERTIFICATE.write_bytes(certificate_and_key)
    config = yaml.safe_load(bootstrap_kubeconfig.read_text())
    config["users"][0]["user"] = dict.fromkeys(("client-certificate", "client-key"), str(_CERTIFICATE))
    beside = kubeconfig.with_suffix(".new")
    beside.write_text(yaml.safe_dump(config))
    beside.replace(kubeconfig)
