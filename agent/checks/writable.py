"""Whether the upgrade can write where it must. Nothing is written to find out."""

import fcntl
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agent.host import Host
from resources.kubeadm.findings import Finding
from resources.text import some

_GET_FLAGS = 0x80086601
"""FS_IOC_GETFLAGS, as x86-64 and Arm number it."""
_IMMUTABLE, _APPEND_ONLY = 0x10, 0x20
_READ_ONLY = "on a read-only file system. Mount it for writing, or install the release there yourself and use local"
_FLAGGED = "immutable or append-only. Run chattr -ia on each"


def check_writable(host: Host, node: str, paths: Iterable[str]) -> list[Finding]:
    """What does not exist yet is judged by the folder in which it would be made."""
    stuck: dict[str, set[str]] = {}
    for path in map(host.path, paths):
        nearest = next(each for each in (path, *path.parents) if each.exists())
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
