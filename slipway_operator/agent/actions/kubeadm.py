"""Installing and running kubeadm, with the user's UpgradeConfiguration and patches."""

import asyncio
from contextlib import nullcontext, suppress

import yaml

from slipway_operator.activities.kubeadm.actions import (
    CheckKubeadm,
    InstallKubeadm,
    KubeadmUpgrade,
    RestoreKubeadm,
    WithBinaries,
    WithKubeadmOptions,
)
from slipway_operator.activities.kubeadm.certificates import LEAVES, Certificate
from slipway_operator.activities.kubeadm.cluster import upgrade_configuration
from slipway_operator.agent import adopted, kubelet, static_pods, trial
from slipway_operator.agent.actions import certificates
from slipway_operator.agent.actions.certificates import as_they_were, long_lived, renew
from slipway_operator.agent.host import KEPT, STATE, Host
from slipway_operator.agent.releases import expect_version, install, kubelet_owner, located
from slipway_operator.agent.rendering import write_patches
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.versions import Version

_KEPT = f"{KEPT}/kubeadm"


def write_files(action: WithKubeadmOptions, host: Host, folder: str, *, renewal: bool = True) -> tuple[str, str]:
    """Returns the config file and the patches folder."""
    config_file = f"{folder}/config.yaml"
    patches_dir = f"{folder}/patches"
    write_patches(host, patches_dir, action.patches)
    if action.config:
        settings: Json = {} if renewal else {"certificateRenewal": False}
        settings |= {"patches": {"directory": patches_dir}} if action.patches else {}
        config = _with_settings(action.config, settings) if settings else action.config
        host.write(config_file, config.encode())
    return config_file, patches_dir


def patches_in_force(action: WithKubeadmOptions, host: Host, command: str) -> dict[str, str]:
    """The user's patches for `apply` or `node`, and this node's adopted ones."""
    return _users_patches(action, host, command) | adopted.read(host)


def _users_patches(action: WithKubeadmOptions, host: Host, command: str) -> dict[str, str]:
    """The Operation's patches, or else those in a folder on the node that the config names."""
    folder = dig(upgrade_configuration(action.config), command, "patches", "directory")
    if adopted.apart_from(action.patches) or not folder:
        return action.patches
    files = (host.path(f"{folder}/{each.name}") for each in host.path(folder).glob("*"))
    return {file.name: file.read_text() for file in files if file.suffix in (".json", ".yaml")} | action.patches


def _with_settings(config: str, settings: Json) -> str:
    documents = [document for document in yaml.safe_load_all(config) if document]
    for document in documents:
        if document.get("kind") == "UpgradeConfiguration":
            for command in ("apply", "node"):
                document[command] = (document.get(command) or {}) | settings
    return yaml.safe_dump_all(documents)


async def install_kubeadm(action: InstallKubeadm, work: Work) -> None:
    action = await located(action, work.host)
    if action.release_url and work.host.path(static_pods.manifest_of("kube-apiserver")).exists():
        await _keep(action, work.host)
    await install(action, work, "kubeadm")
    await expect_version(action, work, "kubeadm", "version", "-o", "short")


async def _keep(action: InstallKubeadm, host: Host) -> None:
    """A control plane keeps the last kubeadm that was replaced, for its way back."""
    if (old := await _installed(action, host)) and str(old) != action.version:
        await asyncio.to_thread(host.copy, action.binary("kubeadm"), f"{_KEPT}/{old}")
        for other in host.path(_KEPT).iterdir():
            if other.name != str(old):
                other.unlink()


async def restore_kubeadm(action: RestoreKubeadm, work: Work) -> None:
    host = work.host
    action = await located(action, host)
    version = Version.parse(action.version)

    async def chosen() -> str:
        installed = await _installed(action, host)
        kept = [Version.parse(each.name) for each in host.path(_KEPT).glob("v*")]
        fitting = [each for each in kept if installed and each < installed > version and each[:2] == version[:2]]
        return str(max(fitting, default=""))

    old = await work.remember("version", chosen)
    owner = await kubelet_owner(action, host) if old else None
    if owner and owner.manager.is_staged(old):
        await owner.manager.install(work, "revert", old, "kubeadm")
    # Where a package has brought the new one, a mere copy would differ from that package, and block the next upgrade.
    elif old and not (owner and (Version.find(await owner.manager.installed("kubeadm")) or version) > version):
        await asyncio.to_thread(host.copy, f"{_KEPT}/{old}", action.binary("kubeadm"))
    work.output += f"kubeadm is {await _installed(action, host)}."


async def _installed(action: WithBinaries, host: Host) -> Version | None:
    code, output = await host.execute([action.binary("kubeadm"), "version", "-o", "short"])
    return None if code else Version.find(output)


async def kubeadm_upgrade(action: KubeadmUpgrade, work: Work) -> Json:
    if action.only_kube_proxy and {"addon", "addon/kube-proxy"} & {*action.configured("node", "skipPhases")}:
        work.output = "The UpgradeConfiguration skips kube-proxy."
        return {}
    action = await located(action, work.host)
    host = work.host
    # A dry run prints the files that it would write, and adopted values must stay out of the task's output.
    if (action.patches or adopted.read(host)) and not action.dry_run:
        action = action.but(patches=patches_in_force(action, host, action.section))
    before: dict[str, Certificate] = {}
    kept = None
    if not action.dry_run and not action.only_kube_proxy:
        trial.forget(host)
        kept = await kubelet.keep(work, action.binary_dir)
        if action.renews and host.path(static_pods.manifest_of("kube-apiserver")).exists():
            before = await as_they_were(work, _renewable(action, host))
    # kubeadm renews every certificate or none. To keep a long-lived one, the others are renewed by name afterwards.
    lasting = long_lived(action, before)
    files = write_files(action, host, f"{STATE}/kubeadm/{work.step}", renewal=not lasting)
    with kept.rewriting() if kept else nullcontext():
        await work.run("kubeadm", action.argv(*files, renewal=not lasting))
    if lasting:
        due = {name: each for name, each in before.items() if name not in lasting}
        return await renew(action, work, list(due), due) | {"longLived": [each.wire() for each in lasting.values()]}
    # kubeadm restarts only its own pods.
    after = certificates.certificates_on(host, action.certificates_dir, before)
    renewed = {name: each for name, each in after.items() if each.serial != before[name].serial}
    restarted = certificates.restart_readers(host, certificates.other_readers(host, renewed), renewed.values())
    return {"restarted": restarted} if restarted else {}


def _renewable(action: KubeadmUpgrade, host: Host) -> dict[str, Certificate]:
    """A file that holds no certificate is left for kubeadm to report."""
    found: dict[str, Certificate] = {}
    for name in LEAVES:
        with suppress(ActionFailed):
            found |= certificates.certificates_on(host, action.certificates_dir, [name])
    return {name: each for name, each in found.items() if not each.external}


async def check_kubeadm(action: CheckKubeadm, work: Work) -> None:
    action = await located(action, work.host)
    work.output = await work.probe(action.binary("kubeadm"), "version", "-o", "short")
