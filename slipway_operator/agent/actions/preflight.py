"""The checks that need the node itself, and fetching all that its upgrade will use."""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slipway_operator.activities.kubeadm.actions import RELEASED, InstallKubeadm, Preflight
from slipway_operator.activities.kubeadm.cluster import image_version
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.agent import journal, kubeadm_files
from slipway_operator.agent.checks import etcd as etcd_checks
from slipway_operator.agent.checks import images
from slipway_operator.agent.checks.installation import check_installation, check_writable, stage_packages
from slipway_operator.agent.checks.kubeadm import ask_kubeadm, check_folder, check_kubelet_config, check_manifests
from slipway_operator.agent.checks.kubelet import check_cgroups, check_flags
from slipway_operator.agent.etcd import Etcd
from slipway_operator.agent.host import BACKUPS, RELEASES, STATE, Host
from slipway_operator.agent.installation import located, package_manager
from slipway_operator.agent.packages.manager import PackageManager
from slipway_operator.agent.releases import expect_version, fetch
from slipway_operator.agent.work import Work
from slipway_operator.core.model import Json
from slipway_operator.core.versions import Version

_BYTES_PER_RELEASE = 400_000_000
"""Its binaries, a download in progress, and the kept copy of the kubelet that it replaces."""
_KUBEADM_BACKUPS = "/etc/kubernetes/tmp"
_CANNOT_EXECUTE = 126


async def preflight(action: Preflight, work: Work) -> Json:
    host = work.host
    # Every other check writes there.
    if stuck := [each for each in check_writable(host, action.node, [STATE]) if each.blocks(action.ignored)]:
        return {"findings": [finding.wire() for finding in stuck]}
    if action.planned_steps:
        await asyncio.to_thread(journal.save, host, work.owner_uid, action.planned_steps)
    patches = kubeadm_files.patches_in_force(action, host, "apply" if action.applies else "node")
    action = (await located(action, host)).but(patches=patches)
    etcd = Etcd.on(host, action.certificates_dir) if action.control_plane else None
    of_etcd, snapshot_size = await etcd_checks.check_health(action, etcd) if etcd else ([], 0)
    found = await asyncio.to_thread(_check_disk, action, host, etcd, snapshot_size)
    found += await check_installation(action, host)
    can_stage = not any(finding.blocks(action.ignored) for finding in found)
    found += of_etcd + check_cgroups(action, host) + check_kubelet_config(action, work)
    if action.control_plane:
        found += check_folder(action, work) + await check_manifests(action, work)
    if can_stage:
        found += await _stage(action, work, etcd)
    return {"findings": [finding.wire() for finding in found]}


async def _stage(action: Preflight, work: Work, etcd: Etcd | None) -> list[Finding]:
    packages = await package_manager(action, work.host)
    found = await stage_packages(action, work, packages) if packages else []
    etcd_path = []
    for version in action.versions:
        work.tell(f"{version} to be downloaded")
        async with _binaries(action, work, packages, version) as (kubeadm, new_kubelet):
            found += await check_flags(action, work.host, new_kubelet, version)
            needed = await images.needed_images(action, work, kubeadm, version)
            found += await images.stage(action, work, kubeadm, version, needed)
            if etcd and (image := next((each for each in needed if "/etcd:" in each), "")):
                etcd_path.append((Version.parse(version), image_version(image)))
                found += await etcd_checks.stage_patches(action, work, etcd, kubeadm, etcd_path)
            if version == action.next_version and not any(finding.blocks(action.ignored) for finding in found):
                found += await ask_kubeadm(action, work, kubeadm)
    return found + (etcd_checks.check_versions(action, etcd, etcd_path) if etcd else [])


@asynccontextmanager
async def _binaries(
    action: Preflight, work: Work, packages: PackageManager | None, version: str
) -> AsyncIterator[tuple[str, str]]:
    """That version's kubeadm and kubelet, in a place where they can be run."""
    host, folder, scratch = work.host, action.binary_dir, []
    try:
        if packages:
            folder = await packages.unpack(version)
            scratch.append(folder)
        elif action.release_url:
            folder = f"{RELEASES}/{version}"
            for name in RELEASED:
                await fetch(work, action.release_url, version, name, ca=action.release_ca)
        new_kubelet = "kubelet-new" if host.path(f"{folder}/kubelet-new").exists() else "kubelet"
        tried = await host.execute([f"{folder}/kubeadm", "version", "-o", "short"])
        if tried.exit_code == _CANNOT_EXECUTE and action.release_url:  # Hardened hosts mount /var noexec.
            beside = f"{action.binary_dir}/.slipway-{version}"
            scratch.append(beside)
            for name in ("kubeadm", new_kubelet):
                await asyncio.to_thread(host.copy, f"{folder}/{name}", f"{beside}/{name}")
            folder = beside
        staged = InstallKubeadm(binary_dir=folder, version=version, release_url=action.release_url)
        await expect_version(staged, work, "kubeadm", "version", "-o", "short")
        await expect_version(staged, work, new_kubelet, "--version")
        yield staged.binary("kubeadm"), staged.binary(new_kubelet)
    finally:
        for each in scratch:
            shutil.rmtree(host.path(each), ignore_errors=True)


def _check_disk(action: Preflight, host: Host, etcd: Etcd | None, snapshot_size: int) -> list[Finding]:
    unstaged = [version for version in action.versions if not host.path(f"{RELEASES}/{version}").exists()]
    needs = Counter({STATE: _BYTES_PER_RELEASE * len(unstaged)})
    if etcd:
        needs[_KUBEADM_BACKUPS] = etcd.data_size()
        needs[BACKUPS] = snapshot_size * (2 if action.next_version in action.etcd_patches else 1)
    disks: dict[int, list[str]] = {}
    for folder in +needs:
        disks.setdefault(os.stat(_nearest(host, folder)).st_dev, []).append(folder)
    found = []
    for folders in disks.values():
        needed, free = sum(needs[folder] for folder in folders), shutil.disk_usage(_nearest(host, folders[0])).free
        if needed > free:
            text = (
                f"{action.node} needs {needed:,} bytes for {', '.join(folders)}, and has {free:,} free. Make room; "
                f"older backups in {_KUBEADM_BACKUPS} and {BACKUPS} are yours to delete."
            )
            found.append(Finding(check="disk", subject=action.node, text=text))
    return found


def _nearest(host: Host, folder: str) -> str:
    path = host.path(folder)
    return str(next(each for each in (path, *path.parents) if each.exists()))
