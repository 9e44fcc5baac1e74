"""The names in a control plane's certificates. Those added by hand are adopted too, though no patch can hold them."""

from collections.abc import Mapping

from slipway_operator.activities.kubeadm.certificates import LEAVES
from slipway_operator.activities.reconfigure.actions import CERTIFICATES
from slipway_operator.agent import adopted
from slipway_operator.agent.actions.certificates import parse_certificate, read_certificate
from slipway_operator.agent.rendering import Renderer, certificates_dir
from slipway_operator.core.model import Json

SANS = {
    "apiserver": ("apiServer", "certSANs"),
    "etcd-server": ("etcd", "local", "serverCertSANs"),
    "etcd-peer": ("etcd", "local", "peerCertSANs"),
}


async def configured(renderer: Renderer, pods: Mapping[str, Json]) -> dict[str, frozenset[str]]:
    """The names that kubeadm gives each certificate, by its file's stem."""
    issued = await renderer.certificates(pods, "all")
    return {stem: parse_certificate(certificate).names for stem, (certificate, _) in issued.items()}


async def added_by_hand(renderer: Renderer, pods: Mapping[str, Json]) -> list[str]:
    """Each is a certificate and one of its names, with a space between them."""
    host = renderer.work.host
    files = {name: f"{certificates_dir(renderer.cluster)}/{LEAVES[name][0]}.crt" for name in SANS}
    files = {name: file for name, file in files.items() if LEAVES[name].reader in pods and host.path(file).exists()}
    given = await configured(renderer, pods) if files else {}
    return [
        f"{name} {each}"
        for name, file in files.items()
        for each in sorted(read_certificate(host, file).names - given[LEAVES[name][0]])
    ]


def document_for(setting: str) -> adopted.Document:
    """kubeadm knows no such target, and passes over the file."""
    return adopted.Document(CERTIFICATES, "names.yaml", setting, None, {"keep": setting})


def adopted_for(certificate: str, patches: adopted.Patches) -> set[str]:
    settings = (each.partition(" ") for each in adopted.settings_in(patches, CERTIFICATES))
    return {name for of, _, name in settings if of == certificate}
