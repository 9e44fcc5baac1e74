"""Replacing the kubelet, and putting the old one back."""

import asyncio

from slipway_operator.activities.kubeadm.actions import FindKeptKubelet, RestoreKubelet, UpgradeKubelet
from slipway_operator.agent import kubelet
from slipway_operator.agent.kubelet import REWRITTEN_BY_KUBEADM, Kept
from slipway_operator.agent.packages.edits import bring_back_programs
from slipway_operator.agent.pruning import prune_releases
from slipway_operator.agent.releases import expect_version, install, kubelet_owner, located
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version


async def upgrade_kubelet(action: UpgradeKubelet, work: Work) -> None:
    """A kubelet that does not come up is reverted here, because nobody else can reach a node that has none."""
    action = await located(action, work.host)

    async def version_before() -> str:
        kept = await kubelet.keep(work, action.binary_dir)
        return kept.version if kept else action.version

    old = Kept(work.host, action.binary_dir, await work.remember("version", version_before))
    # A revert undoes the restart before it, so each one begins a new round of commands.
    rounds = sum(work.recall(f"reverted-{attempt}") is not None for attempt in range(1, work.attempt))
    log = work.recall(f"reverted-{work.attempt}")
    if log is None:
        if rounds:
            await asyncio.to_thread(_resume_new_files, work, old)
        await _replace(action, work, f"install-{rounds + 1}")
        if await _restarts(action, work, f"new-{rounds + 1}"):
            Kept(work.host, action.binary_dir, action.version).forget_rewriting()
            if not action.release_url:
                work.host.path(action.binary("kubelet-new")).unlink(missing_ok=True)
            await asyncio.to_thread(prune_releases, work.host, Version.parse(action.version))
            return
        if old.version == action.version:
            message = f"the kubelet {action.version} did not come up, and there is no older one to put back"
            raise ActionFailed(message, output=await kubelet.last_log_lines(work.host))
        for file in REWRITTEN_BY_KUBEADM:
            work.host.copy(file, work.note_file(_set_aside(file)))
        log = await work.remember(f"reverted-{work.attempt}", lambda: kubelet.last_log_lines(work.host))
    trouble = await _put_back(action, work, old, f"revert-{rounds + 1}")
    state = "is running" if await _restarts(action, work, f"old-{rounds + 1}") else "did not come up either"
    message = f"the kubelet {action.version} did not come up. {old.version} was put back with its files, and {state}"
    raise ActionFailed(message + trouble, output=log)


async def find_kept_kubelet(action: FindKeptKubelet, work: Work) -> None:
    _require(Kept(work.host, "", action.version))


def _require(kept: Kept) -> None:
    if not kept.keeper:
        others = [each.name for each in kept.host.path(kept.folder).parent.glob("v*")]
        instead = f", or roll back to one that is kept: {some(others)}" if others else ""
        raise ActionFailed(f"{kept.folder} holds no kept kubelet. Install {kept.version} by hand{instead}")


async def restore_kubelet(action: RestoreKubelet, work: Work) -> None:
    action = await located(action, work.host)
    kept = Kept(work.host, action.binary_dir, action.version)
    _require(kept)
    trouble = await _put_back(action, work, kept, "revert")
    if not await _restarts(action, work, f"kept-{work.attempt}"):
        log = await kubelet.last_log_lines(work.host)
        raise ActionFailed(f"the kubelet {action.version} was put back, but did not come up{trouble}", output=log)
    if trouble:
        raise ActionFailed(f"the kubelet {action.version} is running{trouble}")


async def _put_back(action: UpgradeKubelet | RestoreKubelet, work: Work, kept: Kept, command: str) -> str:
    """The copy goes back whatever becomes of the package, so that the node has a kubelet. Returns what went wrong."""
    work.tell(f"the kubelet {kept.version} to be put back")
    owner = await kubelet_owner(action, work.host)
    trouble = ""
    if owner and owner.manager.is_staged(kept.version):
        try:
            await owner.manager.install(work, command, kept.version, "kubelet")
        except (ActionFailed, OSError) as error:
            trouble = f". Its package could not be installed again: {error}"
    await asyncio.to_thread(kept.put_back)
    await asyncio.to_thread(bring_back_programs, work.host, kept.version)
    return trouble


async def _replace(action: UpgradeKubelet, work: Work, command: str) -> None:
    await install(action, work, "kubelet", "kubectl", command=command)
    # Upstream's agent leaves the new kubelet here for another tool to swap in.
    handed_over = work.host.path(action.binary("kubelet-new"))
    if not action.release_url and handed_over.exists():
        await expect_version(action, work, "kubelet-new", "--version")
        await asyncio.to_thread(work.host.write, action.binary("kubelet"), handed_over, 0o755)
    await expect_version(action, work, "kubelet", "--version")


async def _restarts(action: UpgradeKubelet | RestoreKubelet, work: Work, name: str) -> bool:
    await kubelet.restart(work, name)
    return await kubelet.comes_up(work.host, action.patience.total_seconds(), work.tell)


def _resume_new_files(work: Work, old: Kept) -> None:
    """Bring back what kubeadm wrote for the new kubelet, unless a person has edited the file since the revert."""
    for file in REWRITTEN_BY_KUBEADM:
        if work.host.read(file) == work.host.read(old.copy_of(file)):
            work.host.copy(work.note_file(_set_aside(file)), file)


def _set_aside(file: str) -> str:
    return f"new-{file.rpartition('/')[2]}"
