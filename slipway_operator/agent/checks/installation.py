"""Whether the new kubelet can be installed and will be the one that runs, and whether the old one can come back."""

import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path, PurePosixPath

from slipway_operator.activities.kubeadm.actions import RELEASED, Preflight
from slipway_operator.activities.kubeadm.certificates import MANIFESTS
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.agent import kubelet
from slipway_operator.agent.downloads import node_variables
from slipway_operator.agent.host import USUAL_PATH, Host
from slipway_operator.agent.packages import config
from slipway_operator.agent.packages.config import matching, minor_of
from slipway_operator.agent.packages.edits import NEEDED, REPLACED, Edit
from slipway_operator.agent.packages.manager import PARTS, PackageManager
from slipway_operator.agent.releases import kubelet_folder, kubelet_owner
from slipway_operator.agent.static_pods import manifest_of
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.text import some
from slipway_operator.core.trial import COMPONENTS

_GET_FLAGS = 0x80086601
"""FS_IOC_GETFLAGS, as x86-64 and Arm number it."""
_IMMUTABLE = 0x10
_APPEND_ONLY = 0x20
_READ_ONLY = "on a read-only file system. Mount it for writing, or install the release there yourself and use local"
_FLAGGED = "immutable or append-only. Run chattr -ia on each"


def check_writable(host: Host, node: str, paths: Iterable[str]) -> list[Finding]:
    """What does not exist yet is judged by the folder in which it would be made."""
    stuck: dict[str, set[str]] = {}
    for nearest in map(host.nearest, paths):
        if why := _obstacle(nearest):
            stuck.setdefault(why, set()).add(os.path.normpath(f"/{nearest.relative_to(host.root)}"))
    texts = [f"The upgrade must write {some(names)} on {node}, which is {why}." for why, names in stuck.items()]
    return [Finding(check="install", subject=f"{node}/writable", text=text) for text in texts]


def _obstacle(path: Path) -> str:
    if not path.is_file() and not path.is_dir():
        return ""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return _READ_ONLY
    with suppress(OSError):  # Not every file system has these flags.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            (flags,) = struct.unpack_from("i", fcntl.ioctl(descriptor, _GET_FLAGS, bytes(8)))
        finally:
            os.close(descriptor)
        return _FLAGGED if flags & (_IMMUTABLE | _APPEND_ONLY) else ""
    return ""


async def check_packages(action: Preflight, packages: PackageManager) -> list[Finding]:
    host = packages.host
    node = action.node
    shipped: set[str] = set()
    edits: set[Edit] = set()
    stuck: set[str] = set()
    keyrings = await packages.keys_to_renew()
    written = {name for name in keyrings if name.startswith("/")}
    for version, part in product(action.versions, PARTS):
        survey = await packages.survey(version, part)
        shipped |= {*survey.files}
        edits |= {*survey.edits}
        for file, held in (await packages.holds_after(version, part)).items():
            stuck |= {f"`{rule}` in {file}" for rule in held.stuck}
            written |= {file} if held.text != config.read(host, file) else set()
        if source := packages.source_to_move(minor_of(version)):
            written.add(source.file)
    diverted = {file: other for file, other in (await packages.diversions()).items() if file in shipped}
    written |= shipped - diverted.keys() - {edit.file for edit in edits if edit.is_config}
    found = check_writable(host, node, {*written, *(str(PurePosixPath(file).parent) for file in written)})
    found += _check_edits(action, edits) + _check_diversions(node, diverted)
    if stuck:
        text = f"The upgrade of {node} passes over {some(stuck)}, and cannot move it to the new version. Correct it."
        found.append(_finding(node, "holds", text))
    for keyring, keys in keyrings.items():
        text = (
            f"The signing key {some(key.fingerprint for key in keys)} in {keyring} on {node} is out of date. The "
            "repository serves a renewal with the same fingerprint, which replaces it when kubeadm is installed."
        )
        found.append(_finding(node, "key", text))
    return found


def _check_edits(action: Preflight, edits: set[Edit]) -> list[Finding]:
    """Nothing is said of a file that is meant to be edited, or of documents that were left out to save room."""
    node = action.node
    found = []
    if kept := {e.file for e in edits if e.is_kept and not e.is_config and not e.file.startswith("/usr/share/")}:
        text = (
            f"Someone has changed or removed {some(kept)} on {node}. The upgrade keeps that, so the new package's "
            "copy is not used. An upgrade of the package by hand would undo it; a unit's settings are safe in "
            "/etc/systemd/system/kubelet.service.d."
        )
        found.append(_finding(node, "edits", text))
    if missing := {edit.file for edit in edits if not edit.is_kept and edit.kind == "removed"}:
        found.append(_finding(node, "edits", f"The upgrade needs {some(missing)}, and puts it back on {node}."))
    replaced = {edit.file for edit in edits if not edit.is_kept} - missing
    # Network plugins write over those of kubernetes-cni as a matter of course, so only a build of one's own blocks.
    own = replaced & set(map(action.binary, RELEASED))
    for programs, way in ((own, " To keep builds of your own, start again with release-url."), (replaced - own, "")):
        if programs:
            text = f"A package will replace {some(programs)} on {node}, which no package has put there."
            found.append(_finding(node, "programs", f"{text} A copy goes to {REPLACED}.{way}", blocking=bool(way)))
    return found


def _check_diversions(node: str, diverted: dict[str, str]) -> list[Finding]:
    return [
        _finding(
            node,
            "diversions",
            f"dpkg diverts {file} on {node}, so the new one goes to {other} and yours stays in use. "
            f"Unless that is meant, run: dpkg-divert --remove {file}",
            blocking=file in NEEDED,
        )
        for file, other in sorted(diverted.items())
    ]


def _finding(node: str, about: str, text: str, *, blocking: bool = False) -> Finding:
    return Finding(check="install", subject=f"{node}/{about}", text=text, blocking=blocking)


async def check_installation(action: Preflight, host: Host) -> list[Finding]:
    return [
        *await _check_kubelet(action, host),
        *check_writable(host, action.node, _written(action, host)),
        *_check_path(action, host),
    ]


async def _check_kubelet(action: Preflight, host: Host) -> list[Finding]:
    def finding(text: str, *, blocking: bool, about: str = "") -> list[Finding]:
        return [Finding(check="install", subject=action.node + about, text=text, blocking=blocking)]

    folder = await kubelet_folder(host)
    ours = action.binary("kubelet")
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
    """The paths that the upgrade writes. With `local` that leaves out the binaries, unless a kubelet-new is there."""
    paths = ["/var/lib/kubelet", "/etc/kubernetes", *kubelet.REWRITTEN_BY_KUBEADM]
    if action.release_url or host.path(action.binary("kubelet-new")).exists():
        paths += [action.binary_dir, *map(action.binary, RELEASED)]
    if action.control_plane:
        paths += [MANIFESTS, *map(manifest_of, (*COMPONENTS, "etcd")), action.certificates_dir]
        paths += ["/etc/kubernetes/tmp", *matching(host, ["/etc/kubernetes/*.conf"])]
    return paths


def _check_path(action: Preflight, host: Host) -> list[Finding]:
    """Slipway runs each by its full path. A person who types the name would go on getting the old one."""
    found = []
    folders = node_variables(host).get("PATH", USUAL_PATH).split(":")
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
    found = []
    running = await kubelet.installed_version(work.host, action.binary_dir)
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
