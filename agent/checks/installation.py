"""Whether the new kubelet will be the one that runs, and whether the old one can come back."""

from agent import kubelet
from agent.host import Host
from agent.installation import kubelet_folder, kubelet_owner
from agent.packages.manager import PackageManager
from agent.work import ActionFailed, Work
from resources.kubeadm.actions import Preflight
from resources.kubeadm.findings import Finding


async def check_installation(action: Preflight, host: Host) -> list[Finding]:
    def finding(text: str, *, blocking: bool) -> list[Finding]:
        return [Finding(check="install", subject=action.node, text=text, blocking=blocking)]

    folder, ours = await kubelet_folder(host), action.binary("kubelet")
    if folder and host.path(f"{folder}/kubelet") != host.path(ours):
        text = f"systemd runs {folder}/kubelet on {action.node}, but binary-dir would replace {ours}."
        return finding(f"{text} Cancel, and start again without binary-dir.", blocking=True)
    if not folder:
        text = f"Cannot tell from ExecStart which kubelet systemd runs on {action.node}, so {ours} is replaced."
        return finding(f"{text} If that is wrong, set binary-dir.", blocking=not host.path(ours).exists())
    owner = await kubelet_owner(action, host)
    if owner is None or (owner.is_upgradable and action.use_packages):
        return []
    text = (
        f"The package {owner.package} owns {ours} on {action.node}, and this plan goes around {owner.manager.name}, "
        "which may later put an old kubelet back. Hold the package"
    )
    way = ", or leave out release-url, binary-dir and local." if owner.is_upgradable else "."
    return finding(text + way, blocking=False)


async def stage_way_back(action: Preflight, work: Work, packages: PackageManager) -> list[Finding]:
    running = await kubelet.installed_version(work.host, action.binary_dir)
    try:
        if running:
            await packages.stage(str(running), action.package_repository)
    except ActionFailed as error:
        text = f"A revert on {action.node} would put back the kubelet's binary, but not its package: {error}."
        return [Finding(check="install", subject=action.node, text=text, blocking=False)]
    return []
