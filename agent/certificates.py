"""A control plane's certificates on disk, and the static pods that have them in memory."""

import base64
from collections.abc import Collection, Iterable

import yaml

from agent import static_pods
from agent.host import Host
from agent.work import ActionFailed
from agent.x509 import Issue, read_certificate
from resources.kubeadm.certificates import AUTHORITIES, LEAVES, Certificate
from resources.objects import dig, digest


def read(host: Host, folder: str, names: Iterable[str] = (*AUTHORITIES, *LEAVES)) -> dict[str, Certificate]:
    """Those that this node has."""
    found = {}
    for name in names:
        stem, authority = (AUTHORITIES[name], name) if name in AUTHORITIES else LEAVES[name][:2]
        file = f"{folder}/{stem}.crt" if stem else f"/etc/kubernetes/{name}"
        if host.path(file).exists():
            parsed = _parse(host, file)
            found[name] = Certificate(
                name=name,
                expires=parsed.expires,
                serial=f"{parsed.serial:x}",
                authority=authority,
                external=not host.path(f"{folder}/{AUTHORITIES[authority]}.key").exists(),
            )
    return found


def _parse(host: Host, file: str) -> Issue:
    content = host.path(file).read_bytes()
    try:
        if file.endswith(".conf"):
            user = yaml.safe_load(content)["users"][0]["user"]
            embedded = user.get("client-certificate-data")
            content = base64.b64decode(embedded) if embedded else host.path(user["client-certificate"]).read_bytes()
        return read_certificate(content)
    except (ValueError, LookupError, TypeError, yaml.YAMLError):
        # The cause would quote the file, which may hold a key.
        raise ActionFailed(f"{file} holds no readable certificate") from None


def own_readers(host: Host, certificates: Iterable[str]) -> dict[str, str]:
    """The manifests, by pod, of the components of kubeadm's that read these."""
    files = {name: static_pods.manifest_of(name) for name in sorted({LEAVES[each].reader for each in certificates})}
    return {name: file for name, file in files.items() if name and host.path(file).exists()}


def other_readers(host: Host, certificates: Iterable[str]) -> dict[str, str]:
    """The manifests, by pod, that are not kubeadm's but mount one of its kubeconfigs, as kube-vip does admin.conf."""
    kubeconfigs = {f"/etc/kubernetes/{name}" for name in certificates if not LEAVES[name].stem}
    found = {}
    for file, pod in static_pods.read_all(host).items():
        mounted = {dig(volume, "hostPath", "path") for volume in dig(pod, "spec", "volumes", default=[])}
        if mounted & kubeconfigs and pod["metadata"]["name"] not in {leaf.reader for leaf in LEAVES.values()}:
            found[pod["metadata"]["name"]] = file
    return found


def restart(host: Host, readers: dict[str, str], renewed: Collection[Certificate]) -> dict[str, str]:
    """Returns the mark by which each new pod is known."""
    mark = digest([each.serial for each in renewed])
    for file in readers.values():
        static_pods.restart(host, file, mark)
    return dict.fromkeys(readers, mark)
