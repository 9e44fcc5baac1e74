"""What the guests need from the host: its tools, and a cache of the slow things built with them."""

import fcntl
import hashlib
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from labs.driver.commands import say
from slipway_operator.lab.errors import LabError

DEBIAN_PACKAGE_OF = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "debootstrap": "debootstrap",
    "mkfs.ext4": "e2fsprogs",
    "dpkg-deb": "dpkg",
    "gpg": "gnupg",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "unshare": "util-linux",
    "chroot": "coreutils",
}


def require_tools() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise LabError("The guests need a Linux host on x86-64.")
    if missing := [tool for tool in DEBIAN_PACKAGE_OF if not shutil.which(tool)]:
        packages = " ".join(sorted({DEBIAN_PACKAGE_OF[tool] for tool in missing}))
        raise LabError(f"Not on PATH: {', '.join(missing)}. On Debian, run: apt-get install {packages}")
    if os.geteuid() != 0:
        raise LabError("debootstrap and chroot need root. Run this command as root.")


class Cache:
    """Folders named after the recipe that built them, so that a changed recipe is built again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LabError(f"Another `./run guest` is using {self.folder}. Wait for it to end.") from None
            yield

    def emptied(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def built(self, name: str, recipe: object, build: Callable[[Path], None]) -> Path:
        entry = self.folder / f"{name}.{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
        if not (entry / "complete").exists():
            for outdated in self.folder.glob(f"{name}.{'?' * 12}"):
                shutil.rmtree(outdated)
            say(f"Building {name}")
            entry.mkdir(parents=True)
            build(entry)
            (entry / "complete").touch()
        return entry
