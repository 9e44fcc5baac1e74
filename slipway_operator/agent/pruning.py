"""Keeping a node from filling up with backups, kept kubelets and downloaded releases.

A folder is deleted only if it holds a mark that names it. A copy has another name, and earlier releases left no mark.
"""

import shutil

from slipway_operator.activities.kubeadm.rules import most_minors_behind
from slipway_operator.agent.host import KEPT, RELEASES, Host
from slipway_operator.core.versions import Version

MARK = ".slipway-may-delete"
_KEPT_KUBELETS = 3


def mark(host: Host, folder: str, owner_uid: str) -> None:
    host.write(f"{folder}/{MARK}", f"{folder} {owner_uid}\n".encode())


def maker_of(host: Host, folder: str) -> str:
    """The uid of the resource that made the folder. Empty for one that is not ours to delete."""
    named, _, uid = (host.read(f"{folder}/{MARK}") or b"").decode(errors="replace").strip().partition(" ")
    return uid if named == folder else ""


def marked_in(host: Host, parent: str) -> list[str]:
    folders = (f"{parent}/{name}" for name in _folders_in(host, parent))
    return sorted(folder for folder in folders if maker_of(host, folder))


def remove(host: Host, folder: str) -> None:
    """The mark goes last, so that the next run finishes what a crash has left."""
    for each in host.path(folder).iterdir():
        if each.name != MARK:
            shutil.rmtree(each) if each.is_dir() and not each.is_symlink() else each.unlink()
    shutil.rmtree(host.path(folder))


def prune_releases(host: Host, running: Version) -> None:
    """A rollback uses a kept kubelet and its packages, as far back as the skew policy allows."""
    kept = _earlier(host, KEPT, running)
    in_reach = [each for each in kept if running.minor - each.minor <= most_minors_behind(running)]
    for version in kept:
        if version not in in_reach[-_KEPT_KUBELETS:] and maker_of(host, folder := f"{KEPT}/{version}"):
            remove(host, folder)
    for version in _earlier(host, RELEASES, running):
        staged = host.path(f"{RELEASES}/{version}")
        is_of_use = version in in_reach and host.path(f"{KEPT}/{version}").exists() and (staged / "packages").is_dir()
        if not is_of_use:
            shutil.rmtree(staged)


def _folders_in(host: Host, parent: str) -> list[str]:
    return [each.name for each in host.path(parent).glob("*") if each.is_dir() and not each.is_symlink()]


def _earlier(host: Host, parent: str, running: Version) -> list[Version]:
    found = {name: Version.find(name) for name in _folders_in(host, parent)}
    return sorted(version for name, version in found.items() if version and str(version) == name and version < running)
