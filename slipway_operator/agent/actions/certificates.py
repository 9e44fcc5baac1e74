"""Reading a control plane's certificates, renewing them, and restarting the pods that hold the old ones in memory."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import NamedTuple

import yaml

from slipway_operator.activities.kubeadm.actions import ReadCertificates, RenewCertificate, WithCertificates
from slipway_operator.activities.kubeadm.certificates import AUTHORITIES, LEAVES, RESTARTED, Certificate
from slipway_operator.agent import static_pods
from slipway_operator.agent.etcd import MANIFEST
from slipway_operator.agent.host import Host
from slipway_operator.agent.releases import located
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest
from slipway_operator.core.text import some

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END CERTIFICATE-----", re.DOTALL)
_INTEGER, _UTC_TIME, _VERSION = 0x02, 0x17, 0xA0
_EXTENSIONS = 0xA3
_ALTERNATIVE_NAMES = bytes([0x55, 0x1D, 0x11])
_DNS_NAME = 0x82
_IP_ADDRESS = 0x87


class Issue(NamedTuple):
    serial: int
    expires: datetime
    names: frozenset[str]
    """The DNS names and addresses that it is valid for."""


class _Element(NamedTuple):
    tag: int
    content: bytes


def parse_certificate(pem: bytes) -> Issue:
    """Reads the first certificate in the text. Raises ValueError if there is none."""
    if not (block := _PEM.search(pem)):
        raise ValueError("no certificate")
    (certificate,) = _elements(base64.b64decode(block[1]))
    signed, _algorithm, _signature = _elements(certificate.content)
    serial, _algorithm, _issuer, validity, *rest = (each for each in _elements(signed.content) if each.tag != _VERSION)
    _start, end = _elements(validity.content)
    if serial.tag != _INTEGER:
        raise ValueError("no serial number")
    century = "" if end.tag != _UTC_TIME else "19" if end.content >= b"50" else "20"
    expires = datetime.strptime(century + end.content.decode(), "%Y%m%d%H%M%SZ").replace(tzinfo=UTC)
    return Issue(int.from_bytes(serial.content, signed=True), expires, frozenset(_names(rest)))


def _names(fields: list[_Element]) -> Iterator[str]:
    lists = (each for field in fields if field.tag == _EXTENSIONS for each in _elements(field.content))
    for extension in (each for extensions in lists for each in _elements(extensions.content)):
        kind, *_critical, value = _elements(extension.content)
        if kind.content == _ALTERNATIVE_NAMES:
            (names,) = _elements(value.content)
            for name in _elements(names.content):
                if name.tag == _DNS_NAME:
                    yield name.content.decode()
                elif name.tag == _IP_ADDRESS:
                    yield str(ip_address(name.content))


def _elements(der: bytes) -> list[_Element]:
    """Each element is a tag, a length and the content. A length over 127 says how many bytes hold the real one."""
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


def certificates_on(host: Host, folder: str, names: Iterable[str] = (*AUTHORITIES, *LEAVES)) -> dict[str, Certificate]:
    """Those of the named certificates that this node has."""
    found = {}
    for name in names:
        stem, authority = (AUTHORITIES[name], name) if name in AUTHORITIES else LEAVES[name][:2]
        file = f"{folder}/{stem}.crt" if stem else f"/etc/kubernetes/{name}"
        if host.path(file).exists():
            parsed = read_certificate(host, file)
            found[name] = Certificate(
                name=name,
                expires=parsed.expires,
                serial=f"{parsed.serial:x}",
                authority=authority,
                external=not host.path(f"{folder}/{AUTHORITIES[authority]}.key").exists(),
            )
    return found


def read_certificate(host: Host, file: str) -> Issue:
    content = host.path(file).read_bytes()
    try:
        if file.endswith(".conf"):
            user = yaml.safe_load(content)["users"][0]["user"]
            embedded = user.get("client-certificate-data")
            content = base64.b64decode(embedded) if embedded else host.path(user["client-certificate"]).read_bytes()
        return parse_certificate(content)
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


def restart_readers(host: Host, readers: dict[str, str], renewed: Collection[Certificate]) -> dict[str, str]:
    """Restarts each pod once for these certificates, and returns the mark by which its new pod is known."""
    mark = digest([each.serial for each in renewed])
    for file in readers.values():
        static_pods.edit(host, file, ("metadata", "annotations", RESTARTED), mark)
    return dict.fromkeys(readers, mark)


async def read_certificates(action: ReadCertificates, work: Work) -> Json:
    return {"certificates": [each.wire() for each in certificates_on(work.host, action.certificates_dir).values()]}


async def renew_certificates(action: RenewCertificate, work: Work) -> Json:
    action = await located(action, work.host)
    wanted = [name for name in LEAVES if {"all", name} & {*action.certificates}]
    found = certificates_on(work.host, action.certificates_dir, wanted)
    left_out = [name for name in _of_external_etcd(work.host, found) if name not in action.certificates]
    chosen = {name: each for name, each in found.items() if name not in left_out}
    _refuse_the_impossible(action, work.host, chosen)
    before = await as_they_were(work, chosen)
    lasting = long_lived(action, before)
    due = {name: each for name, each in before.items() if name not in lasting}
    result = await renew(action, work, list(due) if lasting else action.certificates, due)
    return result | {"leftOut": left_out, "longLived": [each.wire() for each in lasting.values()]}


async def as_they_were(work: Work, found: Mapping[str, Certificate]) -> dict[str, Certificate]:
    """The certificates when the step first looked, since a later attempt may come after kubeadm has run."""

    async def stored() -> str:
        return json.dumps({name: each.wire() for name, each in found.items()})

    before = json.loads(await work.remember("before", stored))
    return {name: Certificate.model_validate(each) for name, each in before.items()}


def long_lived(action: WithCertificates, found: Mapping[str, Certificate]) -> dict[str, Certificate]:
    """The certificates that outlive what kubeadm would issue today, apart from those of an external CA."""
    ends = datetime.now(UTC) + action.validity
    return {name: each for name, each in found.items() if each.outlives(ends) and not each.external}


async def renew(action: WithCertificates, work: Work, words: list[str], before: Mapping[str, Certificate]) -> Json:
    """Runs `kubeadm certs renew` for each of the words, which together cover the certificates `before`."""
    host = work.host
    for word in words:
        await work.run(f"renew-{word}", action.renewal(word))
    after = certificates_on(host, action.certificates_dir, before)
    for name, old in before.items():
        if name not in after or after[name].serial == old.serial:
            raise ActionFailed(f"kubeadm did not renew {name}", output=work.output)
    restarted = restart_readers(host, _readers(host, after), after.values())
    if cut := [name for name, old in before.items() if old.outlives(after[name].expires)]:
        raise ActionFailed(
            f"kubeadm renewed {some(cut, 11)} for less time than was left, so it has not followed "
            "certificateValidityPeriod. The new ones are in use. Skip this step, and renew them again",
            output=work.output,
        )
    return {"certificates": [each.wire() for each in after.values()], "restarted": restarted}


def _readers(host: Host, found: Mapping[str, Certificate]) -> dict[str, str]:
    return own_readers(host, found) | other_readers(host, found)


def _of_external_etcd(host: Host, found: Mapping[str, Certificate]) -> list[str]:
    """An etcd on other machines keeps its CA's key there, so "all" cannot include what that CA signs."""
    theirs = [name for name, each in found.items() if each.external and each.authority == "etcd-ca"]
    return [] if host.path(MANIFEST).exists() else theirs


def _refuse_the_impossible(action: RenewCertificate, host: Host, chosen: Mapping[str, Certificate]) -> None:
    """kubeadm exits 0 in each of these cases."""
    if not chosen:
        raise ActionFailed(f"this node has none of these certificates: {', '.join(action.certificates)}")
    if external := [name for name, each in chosen.items() if each.external]:
        keys = some({f"{action.certificates_dir}/{AUTHORITIES[LEAVES[name].authority]}.key" for name in external})
        raise ActionFailed(
            f"an external CA signs {some(external, 11)}, since there is no {keys}. Nothing was renewed. "
            "Have that CA sign what `kubeadm certs generate-csr` writes, or list only the other certificates"
        )
    if named := [each for name, each in long_lived(action, chosen).items() if name in action.certificates]:
        raise ActionFailed(
            f"a renewal would shorten {named[0].name}, which is valid until {named[0].expires:%Y-%m-%d}. Nothing was "
            "renewed. Raise certificateValidityPeriod in the ConfigMap kube-system/kubeadm-config, and start again"
        )
    if rivals := static_pods.rivals(host, _readers(host, chosen).values()):
        raise ActionFailed(f"{rivals[0]}. Nothing was renewed. Move the copy out of that folder")
