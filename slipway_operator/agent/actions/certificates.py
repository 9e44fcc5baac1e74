"""Renewing a control plane's certificates without shortening one, and restarting what has the old ones in memory."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from slipway_operator.activities.kubeadm.actions import ReadCertificates, RenewCertificate, WithCertificates
from slipway_operator.activities.kubeadm.certificates import AUTHORITIES, LEAVES, Certificate
from slipway_operator.agent import certificates, static_pods
from slipway_operator.agent.etcd import MANIFEST
from slipway_operator.agent.host import Host
from slipway_operator.agent.installation import located
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.text import some


async def read_certificates(action: ReadCertificates, work: Work) -> Json:
    return {"certificates": [each.wire() for each in certificates.read(work.host, action.certificates_dir).values()]}


async def renew_certificates(action: RenewCertificate, work: Work) -> Json:
    action = await located(action, work.host)
    wanted = [name for name in LEAVES if {"all", name} & {*action.certificates}]
    found = certificates.read(work.host, action.certificates_dir, wanted)
    left_out = [name for name in _of_external_etcd(work.host, found) if name not in action.certificates]
    chosen = {name: each for name, each in found.items() if name not in left_out}
    _refuse_the_impossible(action, work.host, chosen)
    before = await as_they_were(work, chosen)
    lasting = long_lived(action, before)
    due = {name: each for name, each in before.items() if name not in lasting}
    result = await renew(action, work, list(due) if lasting else action.certificates, due)
    return result | {"leftOut": left_out, "longLived": [each.wire() for each in lasting.values()]}


async def as_they_were(work: Work, found: Mapping[str, Certificate]) -> dict[str, Certificate]:
    """When the step first looked, since a later attempt may come after kubeadm has run."""

    async def stored() -> str:
        return json.dumps({name: each.wire() for name, each in found.items()})

    before = json.loads(await work.remember("before", stored))
    return {name: Certificate.model_validate(each) for name, each in before.items()}


def long_lived(action: WithCertificates, found: Mapping[str, Certificate]) -> dict[str, Certificate]:
    """Those that outlive what kubeadm would issue today. It has no say over those of an external CA."""
    ends = datetime.now(UTC) + action.validity
    return {name: each for name, each in found.items() if each.outlives(ends) and not each.external}


async def renew(action: WithCertificates, work: Work, words: list[str], before: Mapping[str, Certificate]) -> Json:
    """Runs `kubeadm certs renew` for each of the words, which together cover the certificates `before`."""
    host = work.host
    for word in words:
        await work.run(f"renew-{word}", action.renewal(word))
    after = certificates.read(host, action.certificates_dir, before)
    for name, old in before.items():
        if name not in after or after[name].serial == old.serial:
            raise ActionFailed(f"kubeadm did not renew {name}", output=work.output)
    restarted = certificates.restart(host, _readers(host, after), after.values())
    if cut := [name for name, old in before.items() if old.outlives(after[name].expires)]:
        raise ActionFailed(
            f"kubeadm renewed {some(cut, 11)} for less time than was left, so it has not followed "
            "certificateValidityPeriod. The new ones are in use. Skip this step, and renew them again",
            output=work.output,
        )
    return {"certificates": [each.wire() for each in after.values()], "restarted": restarted}


def _readers(host: Host, found: Mapping[str, Certificate]) -> dict[str, str]:
    return certificates.own_readers(host, found) | certificates.other_readers(host, found)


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


HANDLERS = {ReadCertificates: read_certificates, RenewCertificate: renew_certificates}
