"""A control plane's certificates on disk, and the static pods that have them in memory."""

import base64
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import yaml

from slipway_operator.activities.kubeadm.certificates import AUTHORITIES, LEAVES, Certificate
from slipway_operator.agent import static_pods
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.objects import dig, digest

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END CERTIFICATE-----", re.DOTALL)
_INTEGER, _UTC_TIME, _VERSION = 0x02, 0x17, 0xA0


class Issue(NamedTuple):
    serial: int
    expires: datetime


class _Element(NamedTuple):
    tag: int
    content: bytes


def read_certificate(pem: bytes) -> Issue:
    """Of the first certificate. Raises ValueError if there is none."""
    if not (block := _PEM.search(pem)):
        raise ValueError("no certificate")
    (certificate,) = _elements(base64.b64decode(block[1]))
    signed, _algorithm, _signature = _elements(certificate.content)
    serial, _algorithm, _issuer, validity, *_ = (each for each in _elements(signed.content) if each.tag != _VERSION)
    _start, end = _elements(validity.content)
    if serial.tag != _INTEGER:
        raise ValueError("no serial number")
    century = "" if end.tag != _UTC_TIME else "19" if end.content >= b"50" else "20"
    expires = datetime.strptime(century + end.content.decode(), "%Y%m%d%H%M%SZ").replace(tzinfo=UTC)
    return Issue(int.from_bytes(serial.content, signed=True), expires)


def _elements(der: bytes) -> list[_Element]:
    """Each is a tag, a length and the content. A length over 127 says how many bytes hold the real one."""
    found = []
    while der:
        tag, length = der[:2]
        start = 2 + (length - 128 if length > 127 else 0)
        end = start + (int.from_bytes(der[2:start]) if length > 127 else length)
        if end > len(der):
            raise ValueError("cut short")
        found.append(_Element(tag, der[start:end]))
        der = der[end:]
    return found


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
