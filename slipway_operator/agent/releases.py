"""Getting a release's binaries, packages and images onto this node, in the way that its kubelet was installed."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from slipway_operator.activities.kubeadm.actions import FromMirror, Install, WithBinaries
from slipway_operator.agent.downloads import fetch_verified
from slipway_operator.agent.host import RELEASES, Host
from slipway_operator.agent.packages.apt import Apt
from slipway_operator.agent.packages.dnf import Dnf
from slipway_operator.agent.packages.manager import PackageManager
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.text import last_lines, some
from slipway_operator.core.versions import Version

A = TypeVar("A", bound=WithBinaries)
_NOT_FOUND = 127
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class KubeletPackage(NamedTuple):
    manager: PackageManager
    package: str
    is_upgradable: bool
    """The package is laid out as upstream's, and the program that downloads it is there."""


async def kubelet_folder(host: Host) -> str:
    """The folder from which systemd runs the kubelet. Empty when the unit does not show it, as with a script."""
    shown = await host.execute(["systemctl", "show", "kubelet", "--property=ExecStart"])
    match = re.search(r"(?:path=|argv\[\]=|[\s'\"])(/[\w./-]*)/kubelet(?=[\s'\"])", shown.output)
    return match[1] if match and host.path(f"{match[1]}/kubelet").is_file() else ""


async def located(action: A, host: Host) -> A:
    """The action, with this node's own folder of binaries unless somebody named one."""
    folder = await kubelet_folder(host) if action.follow_systemd else ""
    return action.but(binary_dir=folder) if folder else action


async def kubelet_owner(action: WithBinaries, host: Host) -> KubeletPackage | None:
    # A package lists the file by its real path, not by way of /bin.
    file = f"/{host.path(action.binary('kubelet')).relative_to(host.root)}"
    managers: list[PackageManager] = [Apt(host)] if host.path("/var/lib/dpkg/status").exists() else []
    if any(host.path(database).is_dir() for database in ("/var/lib/rpm", "/usr/lib/sysimage/rpm")):
        managers.append(Dnf(host))
    for manager in managers:
        if package := await manager.owner_of(file):
            return KubeletPackage(manager, package, package == "kubelet" and bool(manager.program))
    return None


async def package_manager(action: FromMirror, host: Host) -> PackageManager | None:
    """None when this node gets plain binaries."""
    owner = await kubelet_owner(action, host) if action.use_packages else None
    return owner.manager if owner and owner.is_upgradable else None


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
    url = f"{release_url}/{version}/bin/linux/{ARCHITECTURES.get(machine, machine)}/{name}"
    return await fetch_verified(work, url, kept, ca=ca)


class MissingImages(NamedTuple):
    images: list[str]
    cause: str

    def __str__(self) -> str:
        return f"{', '.join(self.images)} ({self.cause})"


async def fetch_images(
    work: Work, images: list[str], *, pull: bool, with_kubeadm: Sequence[str] = ()
) -> MissingImages | None:
    """Returns the images that the node still lacks."""
    missing = await _missing_images(work.host, images)
    cause = "imagePullPolicy is Never"
    if missing and pull:
        work.tell(f"{some(missing, 2)} to be pulled")
        cause = await _pull(work.host, missing, with_kubeadm)
        missing = await _missing_images(work.host, missing)
    return MissingImages(missing, cause) if missing else None


async def _missing_images(host: Host, images: list[str]) -> list[str]:
    codes = [(await host.execute(["crictl", "inspecti", "--quiet", image])).exit_code for image in images]
    if _NOT_FOUND not in codes:
        return [image for image, code in zip(images, codes, strict=True) if code]
    code, listing = await host.execute(["ctr", "--namespace=k8s.io", "images", "list", "--quiet"])
    if code:
        raise ActionFailed(f"Cannot list images without crictl or ctr ({last_lines(listing, 1, 200)}). Install one.")
    return [image for image in images if image not in listing.split()]


async def _pull(host: Host, images: list[str], with_kubeadm: Sequence[str]) -> str:
    """Both programs pull through the container runtime, with its mirrors and CAs. Returns the last complaint."""
    results = [await host.execute(["crictl", "pull", image]) for image in images]
    if results[0].exit_code == _NOT_FOUND and with_kubeadm:
        results = [await host.execute(with_kubeadm)]
    return " ".join(last_lines("".join(output for code, output in results if code), 2, 400).split())
