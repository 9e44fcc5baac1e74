"""A control plane's way back: etcd's data, the PKI and the manifests. Slipway never deletes one."""

import asyncio
import hashlib
import io
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.agent.etcd import Etcd
from slipway_operator.agent.host import BACKUPS, Host
from slipway_operator.agent.journal import JOURNALS
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json

_SNAPSHOT, _FILES, _SUMS = "etcd.db", "kubernetes.tar.gz", "SHA256SUMS"


async def back_up(action: BackUp, work: Work) -> Json:
    async def new_name() -> str:
        return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-before-{action.version}"

    host = work.host
    name = await work.remember("name", new_name)
    folder = f"{BACKUPS}/{name}"
    sums = host.path(f"{folder}/{_SUMS}")
    if not sums.exists():
        await _take(action, host, folder)
    elif action.etcd and _has_run_commands_since(work, sums):
        # A snapshot holds the task that took it, still unfinished. Only a restore hands that task out again.
        return {"restored": True}
    work.output = f"The backup is in {folder}."
    if action.copy_to:
        if not host.path(action.copy_to).is_dir():
            raise ActionFailed(f"backup-copy-dir: {action.copy_to} is not a folder on this node. Mount it")
        copy = f"{action.copy_to}/{name}-{work.step[-12:]}"
        await asyncio.to_thread(_copy, host, folder, copy)
        work.output += f" A copy is in {copy}."
    return {"backup": folder}


async def _take(action: BackUp, host: Host, folder: str) -> None:
    host.path(folder).mkdir(parents=True, exist_ok=True, mode=0o700)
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
    for name in (_SNAPSHOT, _FILES):
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines).encode()


def _copy(host: Host, folder: str, copy: str) -> None:
    host.path(copy).mkdir(exist_ok=True, mode=0o700)
    for name in (_SNAPSHOT, _FILES, _SUMS):
        host.copy(f"{folder}/{name}", f"{copy}/{name}")
    if _checksums(host.path(copy)) != host.path(f"{folder}/{_SUMS}").read_bytes():
        raise ActionFailed(f"the copy in {copy} does not match {folder}/{_SUMS}")


def _has_run_commands_since(work: Work, file: Path) -> bool:
    journals = work.host.path(JOURNALS).glob(f"{work.owner_uid}-*.jsonl")
    return any(journal.stat().st_mtime_ns > file.stat().st_mtime_ns for journal in journals)
