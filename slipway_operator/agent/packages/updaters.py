"""The node's package manager, and the copy that it keeps of a package that may have to come back."""

import asyncio
import shutil

from slipway_operator.agent.host import Host
from slipway_operator.agent.packages import edits
from slipway_operator.agent.packages.apt_updates import AptUpdater
from slipway_operator.agent.packages.dnf_updates import DnfUpdater
from slipway_operator.agent.packages.store import Store
from slipway_operator.agent.packages.updater import Download, Updater
from slipway_operator.agent.work import ActionFailed


def updater_of(host: Host) -> Updater:
    """Either family can have the other's programs, so the list of installed packages decides."""
    status = host.path("/var/lib/dpkg/status")
    if status.is_file() and status.stat().st_size:
        return AptUpdater(host)
    if DnfUpdater(host).program:
        return DnfUpdater(host)
    raise ActionFailed("this node has neither apt nor dnf. Update it with a command of your own, or leave it out")


async def keep(updater: Updater, store: Store, update: Download, version: str, scratch: str = "") -> Download:
    """Copies the installed package's files, and gets the package if it can. Without `scratch` it uses no network."""
    host = updater.host
    name = update.name
    folder = store.kept(name, version)
    await asyncio.to_thread(shutil.rmtree, host.path(folder), ignore_errors=True)
    for file in await updater.files_of([name]):
        if not file.startswith("/etc/") and not host.path(file).is_dir():
            await asyncio.to_thread(edits.copy, host, file, f"{folder}/files{file}")
    package = await updater.package_again(scratch, name, version, f"{folder}/files", folder)
    await asyncio.to_thread(shutil.rmtree, host.path(f"{folder}/files/DEBIAN"), ignore_errors=True)
    return Download(name=name, old=update.new, new=version, file=package, is_exact=update.is_exact)
