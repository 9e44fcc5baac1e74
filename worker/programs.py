"""Installs programs from conda-forge into the user's cache, once, however many processes ask at once."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from slipway_operator.core.errors import BadInput
from slipway_operator.worker.tether import tethered


class NotInstalled(BadInput): ...


def cache_dir() -> Path:
    if chosen := os.environ.get("SLIPWAY_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipway"


def prefix_of(packages: Sequence[str], source: str) -> Path:
    return cache_dir() / "programs" / hashlib.sha256("\n".join([source, *sorted(packages)]).encode()).hexdigest()[:12]


def is_complete(prefix: Path) -> bool:
    return (prefix / ".complete").exists()


@contextmanager
def filling(prefix: Path, packages: Sequence[str]) -> Iterator[bool]:
    """Whether the caller must install them there. It counts as done unless the block raises."""
    if is_complete(prefix):
        yield False
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process to install {', '.join(packages)}", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if needed := not is_complete(prefix):
            print(f"Installing {', '.join(packages)} into {prefix} (first use only)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)  # What an interrupted install left.
        yield needed
        (prefix / ".complete").touch()


async def install(packages: Sequence[str], channel: str) -> Path:
    """Returns the folder that holds the programs of `packages`, each given as `name=version`."""
    prefix = prefix_of(packages, channel)
    with filling(prefix, packages) as needed:
        installer = _with_micromamba if shutil.which("micromamba") else _with_rattler
        if needed and (cause := await installer(packages, channel, prefix)):
            raise NotInstalled(f"Could not install {', '.join(packages)} from {channel}: {cause}")
    return prefix / "bin"


async def _with_micromamba(packages: Sequence[str], channel: str, prefix: Path) -> str:
    argv = ["micromamba", "create", "--yes", "--prefix", str(prefix), "--override-channels", "--channel", channel]
    log = prefix.with_suffix(".log")
    with log.open("w") as output, tethered([*argv, *packages], stdout=output, stderr=output) as process:
        if await asyncio.to_thread(process.wait) == 0:
            return ""
    last_words = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()][-3:]
    return "\n  ".join([f"micromamba failed. Its output, in {log}, ends:", *last_words])


async def _with_rattler(packages: Sequence[str], channel: str, prefix: Path) -> str:
    try:
        import rattler

        records = await rattler.solve(
            [channel],
            list(packages),
            gateway=rattler.Gateway(cache_dir=cache_dir() / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache_dir() / "packages", show_progress=True)
    except Exception as error:  # rattler's errors share no base class.
        return str(error) or type(error).__name__
    return ""
