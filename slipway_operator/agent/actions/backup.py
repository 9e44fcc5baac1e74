"""A control plane's last way back: etcd's data, the PKI, the manifests, and a script that restores them."""

import asyncio
import hashlib
import io
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.agent import pruning, restore_script
from slipway_operator.agent.etcd import Etcd
from slipway_operator.agent.host import BACKUPS, Host
from slipway_operator.agent.journal import JOURNALS
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json

_SNAPSHOT, _FILES, _SUMS = "etcd.db", "kubernetes.tar.gz", "SHA256SUMS"
_SUMMED = (_SNAPSHOT, _FILES, *restore_script.TOOLS)
"""A person may have to correct the script, so it has no checksum."""


async def back_up(action: BackUp, work: Work) -> Json:
    async def new_name() -> str:
        return action.folder or f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-before-{action.version}"

    host = work.host
    if not (action.folder or action.etcd or work.recall("name")) and (earlier := _earlier(action, work)):
        work.output = f"The backup is in {earlier}."
        return {"backup": earlier}
    name = await work.remember("name", new_name)
    folder = f"{BACKUPS}/{name}"
    sums = host.path(f"{folder}/{_SUMS}")
    work.output = f"The backup is in {folder}."
    if not sums.exists():
        await _take(action, work, folder)
    elif action.etcd and _has_run_commands_since(work, sums):
        # A snapshot holds the task that took it, still unfinished. Only a restore hands that task out again.
        return {"restored": True}
    if action.copy_to:
        if not host.path(action.copy_to).is_dir():
            raise ActionFailed(f"backup-copy-dir: {action.copy_to} is not a folder on this node. Mount it")
        copy = f"{action.copy_to}/{name}-{work.step[-12:]}"
        await asyncio.to_thread(_copy, host, folder, copy)
        work.output += f" A copy is in {copy}."
    if action.keep:
        await asyncio.to_thread(_prune, work, action.keep)
    return {"backup": folder}


def _earlier(action: BackUp, work: Work) -> str:
    """The backup that this node took with the snapshot. Its files are those that fit the snapshot's data."""
    own = [each for each in _finished(work.host) if pruning.maker_of(work.host, each) == work.owner_uid]
    return max((each for each in own if each.endswith(f"Z-before-{action.version}")), default="")


def _finished(host: Host) -> list[str]:
    """Oldest first."""
    return [each for each in pruning.marked_in(host, BACKUPS) if host.path(f"{each}/{_SUMS}").exists()]


def _prune(work: Work, keep: int) -> None:
    """The upgrade in hand keeps all of its own, however many."""
    host = work.host
    spared = _finished(host)[-keep:]
    for folder in pruning.marked_in(host, BACKUPS):
        if folder not in spared and pruning.maker_of(host, folder) != work.owner_uid:
            pruning.remove(host, folder)


async def _take(action: BackUp, work: Work, folder: str) -> None:
    host = work.host
    host.path(folder).mkdir(parents=True, exist_ok=True, mode=0o700)
    pruning.mark(host, folder, work.owner_uid)
    if lack := await restore_script.write(host, folder, action.certificates_dir, action.snapshot_on):
        work.output += f" {lack}"
    if action.etcd and (etcd := Etcd.on(host, action.certificates_dir)):
        snapshot = host.path(f"{folder}/{_SNAPSHOT}")
        snapshot.touch(0o600)
        try:
            await etcd.snapshot(snapshot)
        except BaseException:
            snapshot.unlink()
            raise
    await asyncio.to_thread(_archive, host, action.certificates_dir, folder)
    host.write(f"{folder}/{_SUMS}", await asyncio.to_thread(_checksums, host.path(folder)))


def _archive(host: Host, certificates_dir: str, folder: str) -> None:
    """kubeadm's own copies under tmp are left out."""
    places = ["/etc/kubernetes", *([] if certificates_dir.startswith("/etc/kubernetes/") else [certificates_dir])]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for place in places:
            archive.add(host.path(place), place, filter=lambda m: None if m.name == "etc/kubernetes/tmp" else m)
    host.write(f"{folder}/{_FILES}", packed.getvalue())


def _checksums(folder: Path) -> bytes:
    lines = []
    for name in _SUMMED:
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines).encode()


def _copy(host: Host, folder: str, copy: str) -> None:
    host.path(copy).mkdir(exist_ok=True, mode=0o700)
    for name in (*_SUMMED, restore_script.SCRIPT, _SUMS):
        host.copy(f"{folder}/{name}", f"{copy}/{name}")
    if _checksums(host.path(copy)) != host.path(f"{folder}/{_SUMS}").read_bytes():
        raise ActionFailed(f"the copy in {copy} does not match {folder}/{_SUMS}")


def _has_run_commands_since(work: Work, file: Path) -> bool:
    journals = work.host.path(JOURNALS).glob(f"{work.owner_uid}-*.jsonl")
    return any(journal.stat().st_mtime_ns > file.stat().st_mtime_ns for journal in journals)
