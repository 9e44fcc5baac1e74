"""Installs gVisor: two binaries, their options, and a handler in containerd's config."""

import asyncio
import fcntl
import filecmp
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit

from agent.containerd import config_with_handler, reconfigure
from agent.host import STATE, Host
from agent.releases import RELEASES, fetch_verified
from agent.work import ActionFailed, Work
from resources.gardener.containerd import CONFIG
from resources.gardener.gvisor import HANDLER, InstallGVisor
from resources.objects import digest

_RUNSC, _SHIM = "runsc", "containerd-shim-runsc-v1"
_OPTIONS = "/etc/containerd/runsc.toml"


async def install(action: InstallGVisor, work: Work) -> None:
    """Everything that can be refused comes before the first change. On a node that is done, nothing is run."""
    host, folder = work.host, action.binary_path
    handler = {
        "runtime_type": "io.containerd.runsc.v1",
        # With this and binary_name, the folder need not be on containerd's PATH.
        "runtime_path": f"{folder}/{_SHIM}",
        "options": {"TypeUrl": "io.containerd.runsc.v1.options", "ConfigPath": _OPTIONS},
    }
    options = {"binary_name": f"{folder}/{_RUNSC}", "runsc_config": dict(sorted(action.flags.items()))}
    with _alone(host):
        binaries = {name: await _fetch(work, action.release_url, name) for name in (_RUNSC, _SHIM)}
        config = await config_with_handler(work, HANDLER, handler)
        for name, source in binaries.items():
            await asyncio.to_thread(_put, host, source, f"{folder}/{name}")
        await reconfigure(work, {_OPTIONS: tomlkit.dumps(options), CONFIG: config})


@contextmanager
def _alone(host: Host) -> Iterator[None]:
    """Two pools' selectors may match the same node."""
    host.path(STATE).mkdir(parents=True, exist_ok=True)
    with host.path(f"{STATE}/gvisor.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ActionFailed("another installer is putting gVisor on this node") from None
        yield


def _put(host: Host, source: Path, target: str) -> None:
    if not host.path(target).exists() or not filecmp.cmp(source, host.path(target), shallow=False):
        host.write(target, source, 0o755)


async def _fetch(work: Work, release_url: str, name: str) -> Path:
    url = f"{release_url}/{await work.probe('uname', '-m')}/{name}"
    return await fetch_verified(work, url, f"{RELEASES}/gvisor-{digest(release_url)}/{name}", "sha512")


HANDLERS = {InstallGVisor: install}
