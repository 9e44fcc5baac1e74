"""Whether the new kubelet can be installed and will be the one that runs, and whether the old one can come back."""

from agent import kubelet
from agent.checks.packages import check_packages
from agent.checks.writable import check_writable
from agent.downloads import node_variables
from agent.host import USUAL_PATH, Host
from agent.installation import kubelet_folder, kubelet_owner
from agent.packages.files import matching
from agent.packages.manager import PackageManager
from agent.static_pods import manifest_of
from agent.work import ActionFailed, Work
from resources.kubeadm.actions import RELEASED, Preflight
from resources.kubeadm.certificates import MANIFESTS
from resources.kubeadm.cluster import COMPONENTS
from resources.kubeadm.findings import Finding


async def check_installation(action: Preflight, host: Host) -> list[Finding]:
    return [
        *await _check_kubelet(action, host),
        *check_writable(host, action.node, _written(action, host)),
        *_check_path(action, host),
    ]


async def _check_kubelet(action: Preflight, host: Host) -> list[Finding]:
    def finding(text: str, *, blocking: bool, about: str = "") -> list[Finding]:
        return [Finding(check="install", subject=action.node + about, text=text, blocking=blocking)]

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
    text = f"The package {owner.package} owns {ours} on {action.node}"
    if action.use_packages:
        text += (
            ", and Slipway upgrades only one named kubelet, with apt or dnf. Plain binaries would overwrite its files, "
            "and the package manager may later put the old ones back. Install the new packages yourself and start "
            "again with local, or hold the package and accept this finding."
        )
        return finding(text, blocking=True, about="/package")
    text += ", and this plan goes around the package manager, which may later put an old kubelet back. Hold the package"
    way = ", or leave out release-url, binary-dir and local." if owner.is_upgradable else "."
    return finding(text + way, blocking=False)


def _written(action: Preflight, host: Host) -> list[str]:
    """With `local` the binaries are in place already, unless the new kubelet waits beside the old."""
    paths = ["/var/lib/kubelet", "/etc/kubernetes", *kubelet.REWRITTEN_BY_KUBEADM]
    if action.release_url or host.path(action.binary("kubelet-new")).exists():
        paths += [action.binary_dir, *map(action.binary, RELEASED)]
    if action.control_plane:
        paths += [MANIFESTS, *map(manifest_of, (*COMPONENTS, "etcd")), action.certificates_dir]
        paths += ["/etc/kubernetes/tmp", *matching(host, ["/etc/kubernetes/*.conf"])]
    return paths


def _check_path(action: Preflight, host: Host) -> list[Finding]:
    """Slipway runs each by its full path. A person who types the name would go on getting the old one."""
    found, folders = [], node_variables(host).get("PATH", USUAL_PATH).split(":")
    for name in ("kubeadm", "kubectl"):
        first = next(iter(matching(host, [f"{folder}/{name}" for folder in folders if folder.startswith("/")])), "")
        if first and host.path(first) != host.path(action.binary(name)):
            text = (
                f"The PATH of {action.node} leads to {first}, which is not upgraded, before {action.binary(name)}. "
                "Remove it, or make it a link to the other."
            )
            found.append(Finding(check="install", subject=f"{action.node}/path", text=text, blocking=False))
    return found


async def stage_packages(action: Preflight, work: Work, packages: PackageManager) -> list[Finding]:
    """Downloads the new packages and those of the running version, and says what an install would undo."""
    found, running = [], await kubelet.installed_version(work.host, action.binary_dir)
    await packages.wait_for_locks(work.tell)
    for version in action.versions:
        work.tell(f"{version} to be downloaded")
        await packages.stage(version, action.package_repository, work.tell)
    try:
        if running:
            await packages.stage(str(running), action.package_repository, work.tell)
    except ActionFailed as error:
        text = f"A revert on {action.node} would put back the kubelet's binary, but not its package: {error}."
        found.append(Finding(check="install", subject=action.node, text=text, blocking=False))
    return found + await check_packages(action, packages)
