"""The machine that the agent looks after: its files, and programs run in its namespaces."""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

STATE = "/var/lib/slipway"
BACKUPS = f"{STATE}/backups"
KEPT = f"{STATE}/kept"
RELEASES = f"{STATE}/releases"
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SELINUX_LABEL = "security.selinux"
_ENTER_HOST = ("nsenter", "--target", "1", "--mount", "--uts", "--ipc", "--net", "--pid", "--")


class Finished(NamedTuple):
    exit_code: int
    output: str


@dataclass(frozen=True)
class Host:
    root: Path
    execute: Callable[[Sequence[str]], Awaitable[Finished]]
    """For probes. Anything that changes the node goes through `Work.run`, which journals it."""

    def path(self, on_host: str) -> Path:
        """Where a host path is seen from here. An absolute symlink must not lead back into the agent's own image."""
        here = self.root
        ahead = list(PurePosixPath(on_host.lstrip("/")).parts)
        links = 0
        while ahead:
            part = ahead.pop(0)
            if part == "..":
                here = here if here == self.root else here.parent
            elif (here / part).is_symlink() and (links := links + 1) < 40:
                target = os.readlink(here / part)
                here = self.root if target.startswith("/") else here
                ahead[:0] = PurePosixPath(target.lstrip("/")).parts
            else:
                here /= part
        return here

    def nearest(self, on_host: str) -> Path:
        """The path if it exists, or else the closest folder above it that does."""
        path = self.path(on_host)
        return next(each for each in (path, *path.parents) if each.exists())

    def short_of_room(self, needs: Mapping[str, int]) -> list[tuple[list[str], int, int]]:
        """For each disk that lacks the bytes that these folders need: its folders, their need, and what is free."""
        disks: dict[int, list[str]] = {}
        for folder in filter(needs.get, needs):
            disks.setdefault(self.nearest(folder).stat().st_dev, []).append(folder)
        found = [
            (folders, sum(needs[folder] for folder in folders), shutil.disk_usage(self.nearest(folders[0])).free)
            for folders in disks.values()
        ]
        return [(folders, needed, free) for folders, needed, free in found if needed > free]

    def read(self, on_host: str) -> bytes | None:
        file = self.path(on_host)
        return file.read_bytes() if file.exists() else None

    async def unit_state(self, unit: str, properties: str) -> dict[str, str]:
        shown = await self.execute(["systemctl", "show", unit, f"--property={properties}"])
        return dict(line.split("=", 1) for line in shown.output.splitlines() if "=" in line)

    def boot_id(self) -> str:
        return self.path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def write(self, on_host: str, content: bytes | Path, mode: int = 0o600) -> None:
        """Write beside the file and rename: nobody sees half of it, and a running program can be replaced."""
        target = self.path(on_host)
        target.parent.mkdir(parents=True, exist_ok=True)
        beside = target.with_name(f".{target.name}.slipway")
        with open(os.open(beside, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
            # A new file would get its folder's label, and a kubelet with that one runs in the wrong domain.
            with suppress(OSError):
                os.setxattr(file.fileno(), _SELINUX_LABEL, os.getxattr(target, _SELINUX_LABEL))
            os.fsync(file.fileno())
        beside.replace(target)
        sync_folder(target.parent)

    def update(self, on_host: str, content: bytes) -> None:
        """Write a configuration file only if that changes it, and keep its mode."""
        if content != (before := self.read(on_host)):
            self.write(on_host, content, 0o644 if before is None else self.path(on_host).stat().st_mode & 0o777)

    def copy(self, source: str, target: str) -> None:
        """The copy gets the source's mode. A source that does not exist leaves the target alone."""
        if (file := self.path(source)).is_file():
            self.write(target, file, file.stat().st_mode & 0o777)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def enter_host(argv: Sequence[str]) -> Finished:
    """Run a program in the namespaces of the host's first process, which a privileged hostPID pod can see."""
    process = await asyncio.create_subprocess_exec(
        *_ENTER_HOST,
        *argv,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return Finished(await process.wait(), output.decode(errors="replace"))


def log(level: Literal["info", "warning", "error"], event: str, **details: object) -> None:
    now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    sys.stderr.write(json.dumps(details | {"event": event, "level": level, "timestamp": now}) + "\n")
