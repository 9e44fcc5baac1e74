"""What people have done to the files of a package, which an install would undo.

Their edits, removals, modes and owners are carried across it. Only programs are replaced, since that is what an
upgrade is for, and a copy of each is kept for the way back.
"""

import filecmp
import json
import os
import re
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from slipway_operator.agent.host import STATE, Host

REPLACED = f"{STATE}/replaced"
NEEDED = ("/usr/bin/kubeadm", "/usr/bin/kubelet")
_LISTED = re.compile(r"(?m)(?:^| \.)(/.*?)(?: -> .*| link to .*)?$")
_VERIFIED = re.compile(r"(?m)^(missing|[\w.?]{9}) +(?:([a-z]) )?(/.*?)(?: \(.*\))?$")


class Edit(NamedTuple):
    file: str
    kind: Literal["added", "changed", "removed"]
    is_config: bool = False
    """The package expects this file to be edited."""

    @property
    def is_kept(self) -> bool:
        if self.kind == "removed":
            return self.file not in NEEDED
        return PurePosixPath(self.file).parent.name not in ("bin", "sbin")


class FileSurvey(NamedTuple):
    files: list[str]
    """The node's files that the install overwrites."""
    edits: list[Edit]


def _place_of(host: Host, file: str) -> Path:
    """The file itself, even when it is a symbolic link."""
    path = PurePosixPath(file)
    return host.path(str(path.parent)) / path.name


def compare(host: Host, owned: str, verified: str, shipped: str) -> FileSurvey:
    """From what dpkg or rpm prints: the installed packages' files, their differences, and the new packages' files."""
    found = [
        Edit(file, "removed" if marks == "missing" else "changed", kind == "c")
        for marks, kind, file in _VERIFIED.findall(verified)
        if marks == "missing" or {"5", "L"} & set(marks) or _place_of(host, file).is_symlink()
    ]
    present = [file for file in _LISTED.findall(shipped) if host.path(file).exists() and not host.path(file).is_dir()]
    known = {_place_of(host, file) for file in _LISTED.findall(owned)}
    return FileSurvey(present, found + [Edit(file, "added") for file in present if _place_of(host, file) not in known])


def set_aside(host: Host, survey: FileSurvey, folder: str, programs: str) -> None:
    """The index is written last, so a folder without one is unfinished."""
    for edit in survey.edits:
        if edit.kind != "removed":
            copy(host, edit.file, (folder if edit.is_kept else programs) + edit.file)
    access = {file: _access(_place_of(host, file)) for file in survey.files}
    index = {"edits": [edit for edit in survey.edits if edit.is_kept], "access": access}
    host.write(f"{folder}/index", json.dumps(index).encode())


def is_set_aside(host: Host, folder: str) -> bool:
    return host.path(f"{folder}/index").exists()


def bring_back(host: Host, folder: str) -> None:
    """The copies are then deleted, so that a retry does not undo what a person has mended since."""
    index = json.loads(host.path(f"{folder}/index").read_text())
    for edit in map(Edit._make, index["edits"]):
        if edit.kind != "removed":
            copy(host, folder + edit.file, edit.file)
        elif not _place_of(host, edit.file).is_dir():
            _place_of(host, edit.file).unlink(missing_ok=True)
    for file, before in index["access"].items():
        place = _place_of(host, file)
        if before and _access(place) not in (before, []):
            _give(place, before)
    host.path(f"{folder}/index").unlink()
    shutil.rmtree(host.path(folder))


def bring_back_programs(host: Host, version: str) -> None:
    """Restores the programs that were replaced with that version's kubelet. kubeadm stays new, as its package does."""
    folder = f"{REPLACED}/{version}/kubelet"
    copy_tree(host, folder)
    shutil.rmtree(host.path(folder), ignore_errors=True)


def copy_tree(host: Host, folder: str, spared: Sequence[str] = ()) -> None:
    """Copies what is under the folder to the same paths under the root."""
    for each in host.path(folder).rglob("*"):
        file = f"/{each.relative_to(host.path(folder))}"
        if (each.is_symlink() or each.is_file()) and file not in spared:
            copy(host, folder + file, file)


def _access(place: Path) -> list[int]:
    """A regular file's mode, owner and group."""
    if place.is_symlink() or not place.is_file():
        return []
    status = place.stat()
    return [stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid]


def _give(place: Path, access: Sequence[int]) -> None:
    mode, owner, group = access
    os.chown(place, owner, group)
    place.chmod(mode)


def copy(host: Host, source: str, target: str) -> None:
    original = _place_of(host, source)
    double = _place_of(host, target)
    if original.is_symlink() or double.is_symlink():
        double.unlink(missing_ok=True)
    if original.is_symlink():
        double.parent.mkdir(parents=True, exist_ok=True)
        double.symlink_to(original.readlink())
    elif original.is_file() and not (double.is_file() and filecmp.cmp(original, double, shallow=False)):
        host.copy(source, target)
        _give(double, _access(original))
