"""kubeadm, on the node."""

import asyncio
from contextlib import suppress

from slipway_operator.activities.kubeadm.actions import CheckKubeadm, InstallKubeadm, KubeadmUpgrade, Rehearse
from slipway_operator.activities.kubeadm.certificates import LEAVES, Certificate
from slipway_operator.agent import certificates, kubeadm_files, kubelet, static_pods
from slipway_operator.agent.actions.certificates import as_they_were, long_lived, renew
from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.installation import located
from slipway_operator.agent.releases import expect_version, install
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json


async def install_kubeadm(action: InstallKubeadm, work: Work) -> None:
    action = await located(action, work.host)
    await install(action, work, "kubeadm")
    await expect_version(action, work, "kubeadm", "version", "-o", "short")


async def kubeadm_upgrade(action: KubeadmUpgrade, work: Work) -> Json:
    if action.only_kube_proxy and {"addon", "addon/kube-proxy"} & {*action.configured("node", "skipPhases")}:
        work.output = "The UpgradeConfiguration skips kube-proxy."
        return {}
    action, host = await located(action, work.host), work.host
    before: dict[str, Certificate] = {}
    if not action.dry_run and not action.only_kube_proxy:
        await kubelet.keep(work, action.binary_dir)
        if action.renews and host.path(static_pods.manifest_of("kube-apiserver")).exists():
            before = await as_they_were(work, _renewable(action, host))
    # kubeadm renews every certificate or none. To keep a long-lived one, the others are renewed by name afterwards.
    lasting = long_lived(action, before)
    files = kubeadm_files.write(action, host, f"{STATE}/kubeadm/{work.step}", renewal=not lasting)
    await work.run("kubeadm", action.argv(*files, renewal=not lasting))
    if lasting:
        due = {name: each for name, each in before.items() if name not in lasting}
        return await renew(action, work, list(due), due) | {"longLived": [each.wire() for each in lasting.values()]}
    # kubeadm restarts only its own pods.
    after = certificates.read(host, action.certificates_dir, before)
    renewed = {name: each for name, each in after.items() if each.serial != before[name].serial}
    restarted = certificates.restart(host, certificates.other_readers(host, renewed), renewed.values())
    return {"restarted": restarted} if restarted else {}


def _renewable(action: KubeadmUpgrade, host: Host) -> dict[str, Certificate]:
    """kubeadm has its own words for a file that holds no certificate."""
    found: dict[str, Certificate] = {}
    for name in LEAVES:
        with suppress(ActionFailed):
            found |= certificates.read(host, action.certificates_dir, [name])
    return {name: each for name, each in found.items() if not each.external}


async def check_kubeadm(action: CheckKubeadm, work: Work) -> None:
    action = await located(action, work.host)
    work.output = await work.probe(action.binary("kubeadm"), "version", "-o", "short")


async def rehearse(action: Rehearse, work: Work) -> None:
    await asyncio.sleep(action.seconds)
    if action.fail:
        raise ActionFailed("this command always fails")


HANDLERS = {
    InstallKubeadm: install_kubeadm,
    KubeadmUpgrade: kubeadm_upgrade,
    CheckKubeadm: check_kubeadm,
    Rehearse: rehearse,
}
