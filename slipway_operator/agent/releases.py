"""A release's binaries or packages, verified and kept on the node before anything is replaced."""

import asyncio
from pathlib import Path

from slipway_operator.activities.kubeadm.actions import Install
from slipway_operator.agent.downloads import download, proxy_for
from slipway_operator.agent.host import RELEASES
from slipway_operator.agent.installation import package_manager
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.versions import Version

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


async def install(action: Install, work: Work, *names: str, command: str = "install") -> None:
    """All are fetched and verified before the first is replaced. `command` names a package manager's in the journal."""
    if packages := await package_manager(action, work.host):
        await packages.stage(action.version, action.package_repository, work.tell)
        await packages.install(work, command, action.version, names[0])
    elif action.release_url:
        fetched = {
            name: await fetch(work, action.release_url, action.version, name, ca=action.release_ca) for name in names
        }
        for name, file in fetched.items():
            await asyncio.to_thread(work.host.write, action.binary(name), file, 0o755)


async def expect_version(action: Install, work: Work, name: str, *arguments: str) -> None:
    found = Version.find(await work.probe(action.binary(name), *arguments))
    if action.version and found != Version.parse(action.version):
        fix = "check the mirror" if action.release_url else "with local: true, put it on the node first"
        raise ActionFailed(f"{action.binary(name)} is {found}, not {action.version}; {fix}")


async def fetch(work: Work, release_url: str, version: str, name: str, *, ca: str = "") -> Path:
    kept = f"{RELEASES}/{version}/{name}"
    if work.host.path(kept).exists():
        return work.host.path(kept)
    machine = await work.probe("uname", "-m")
    url = f"{release_url}/{version}/bin/linux/{_ARCHITECTURES.get(machine, machine)}/{name}"
    return await fetch_verified(work, url, kept, ca=ca)


async def fetch_verified(work: Work, url: str, kept: str, algorithm: str = "sha256", *, ca: str = "") -> Path:
    """A file gets its final name only once it matches `url.<algorithm>`, so one that is there needs no network."""
    if work.host.path(kept).exists():
        return work.host.path(kept)
    partial = work.host.path(f"{kept}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        await download(url, partial, algorithm, ca, proxy_for(url, work.host))
        await asyncio.to_thread(work.host.write, kept, partial, 0o755)
    finally:
        partial.unlink(missing_ok=True)
    return work.host.path(kept)
