"""The checks that need the node itself, and fetching all that its upgrade will use."""

import asyncio
import re
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slipway_operator.activities.kubeadm.actions import RELEASED, InstallKubeadm, Preflight
from slipway_operator.activities.kubeadm.cluster import with_tag
from slipway_operator.activities.kubeadm.etcd import Route, check_path, moves
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.agent import journal
from slipway_operator.agent.actions.kubeadm import patches_in_force
from slipway_operator.agent.checks.hand_edits import check_folder, check_hand_edits
from slipway_operator.agent.checks.installation import check_installation, check_writable, stage_packages
from slipway_operator.agent.checks.release import ask_kubeadm, check_cgroups, check_flags
from slipway_operator.agent.etcd import Etcd
from slipway_operator.agent.host import BACKUPS, RELEASES, STATE, Host
from slipway_operator.agent.packages.manager import PackageManager
from slipway_operator.agent.releases import expect_version, fetch, fetch_images, located, package_manager
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.versions import Version, image_version

_WANTS_LOGIN = re.compile(r"unauthorized|denied|forbidden|authoriz|authenticat|no basic auth", re.IGNORECASE)
_BYTES_PER_RELEASE = 400_000_000
"""A release's binaries, a download in progress, and the kept copy of the kubelet that it replaces."""
_BYTES_PER_TOOL = 30_000_000
_KUBEADM_BACKUPS = "/etc/kubernetes/tmp"
_CANNOT_EXECUTE = 126


async def preflight(action: Preflight, work: Work) -> Json:
    host = work.host
    # This check comes first, because the others write to the state folder.
    if stuck := [each for each in check_writable(host, action.node, [STATE]) if each.blocks(action.ignored)]:
        return {"findings": [finding.wire() for finding in stuck]}
    if action.planned_steps:
        await asyncio.to_thread(journal.save_planned_steps, host, work.owner_uid, action.planned_steps)
    patches = patches_in_force(action, host, "apply" if action.applies else "node")
    action = (await located(action, host)).but(patches=patches)
    etcd = Etcd.on(host, action.certificates_dir) if action.control_plane else None
    of_etcd, snapshot_size = await _check_etcd(action, etcd) if etcd else ([], 0)
    found = await asyncio.to_thread(_check_disk, action, host, etcd, snapshot_size)
    found += await check_installation(action, host)
    can_stage = not any(finding.blocks(action.ignored) for finding in found)
    found += of_etcd + check_cgroups(action, host)
    if action.control_plane:
        found += check_folder(action.node, host)
    found += await check_hand_edits(action, work)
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
            listing = await work.probe(*await _images_command(action, work, kubeadm, version, "list"))
            needed = action.images.needed(listing, control_plane=action.control_plane)
            found += await stage_images(action, work, kubeadm, version, needed)
            if etcd and (image := next((each for each in needed if "/etcd:" in each), "")):
                etcd_path.append((Version.parse(version), image_version(image)))
                found += await _stage_etcd_patch(action, work, etcd, kubeadm, etcd_path)
            if version == action.next_version and not any(finding.blocks(action.ignored) for finding in found):
                found += await ask_kubeadm(action, work, kubeadm)
    if etcd and etcd.version:
        found += check_path(etcd.version, etcd_path, list(map(Version.parse, action.etcd_patches)))
    return found


@asynccontextmanager
async def _binaries(
    action: Preflight, work: Work, packages: PackageManager | None, version: str
) -> AsyncIterator[tuple[str, str]]:
    """That version's kubeadm and kubelet, in a place where they can be run."""
    host = work.host
    folder = action.binary_dir
    scratch = []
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
        needs[BACKUPS] = (snapshot_size + _BYTES_PER_TOOL) * (2 if action.next_version in action.etcd_patches else 1)
    found = []
    for folders, needed, free in host.short_of_room(needs):
        text = (
            f"{action.node} needs {needed:,} bytes for {', '.join(folders)}, and has {free:,} free. Make room; "
            f"older backups in {_KUBEADM_BACKUPS} and {BACKUPS} are yours to delete."
        )
        found.append(Finding(check="disk", subject=action.node, text=text))
    return found


async def stage_images(action: Preflight, work: Work, kubeadm: str, version: str, needed: list[str]) -> list[Finding]:
    with_kubeadm = await _images_command(action, work, kubeadm, version, "pull")
    try:
        lack = await fetch_images(work, needed, pull=action.images.pull, with_kubeadm=with_kubeadm)
    except ActionFailed as error:
        return [Finding(check="images", subject=action.node, text=str(error))]
    if not lack:
        return []
    lacks = f"{action.node} lacks {lack}."
    # On a control plane kubeadm pulls as Slipway does, with no login, and stops if it cannot.
    ignores_pulls = {"all", "imagepull"} & set(map(str.lower, action.ignore_preflight_errors))
    kubeadm_stops = action.control_plane and not ignores_pulls
    if _WANTS_LOGIN.search(lack.cause) and not kubeadm_stops:
        text = f"{lacks} The kubelet will pull it, with a login that Slipway does not have. Make sure that it has one."
        return [Finding(check="images", subject=action.node, text=text, blocking=False)]
    text = f"{lacks} Add it to the registry, or load it on the node."
    return [Finding(check="images", subject=action.node, text=text)]


async def _images_command(action: Preflight, work: Work, kubeadm: str, version: str, verb: str) -> list[str]:
    name = f"images-{version}.yaml"
    await asyncio.to_thread(work.note, name, action.images.config_file(version))
    return action.images.argv(kubeadm, verb, work.note_file(name))


async def _check_etcd(action: Preflight, etcd: Etcd) -> tuple[list[Finding], int]:
    """Every member must be well, since the upgrade restarts each in turn. Also gives the size of a snapshot."""
    members = await etcd.members()
    found = []
    if unwell := [each for each in members if each.ailment]:
        tally = f"{len(members) - len(unwell)} of {len(members)} are healthy, and a quorum is {len(members) // 2 + 1}"
        causes = "; ".join(f"the member {each.name}: {each.ailment}" if each.name else each.ailment for each in unwell)
        text = f"{causes}{f' ({tally})' if unwell[0].name else ''}. Repair etcd first."
        found.append(Finding(check="etcd", subject=action.node, text=text))
    try:
        return found, await etcd.snapshot_size()
    except ActionFailed as error:
        text = (
            f"Slipway cannot take a snapshot through etcd's gateway ({error}). Set enable-grpc-gateway for etcd. "
            "Or take a snapshot yourself, and accept this finding."
        )
        return found or [Finding(check="backup", subject="etcd", text=text)], 0


async def _stage_etcd_patch(action: Preflight, work: Work, etcd: Etcd, kubeadm: str, path: Route) -> list[Finding]:
    """Fetches the patch that etcd needs before the last release of `path`, using that release's kubeadm."""
    release = str(path[-1][0])
    is_needed = etcd.version and any(move.patch and str(move.release) == release for move in moves(etcd.version, path))
    if not is_needed or release not in action.etcd_patches:
        return []
    image = with_tag(etcd.image, action.etcd_patches[release])
    pinned = action.but(images=action.images.with_etcd(image))
    other = " etcd needs it before its next minor; name a later patch that you have in slipway.dev/etcd-tag."
    return [each.but(text=each.text + other) for each in await stage_images(pinned, work, kubeadm, release, [image])]
