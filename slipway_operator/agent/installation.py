"""How this node's kubelet was installed: where systemd runs it from, and which package owns it."""

import re
from typing import NamedTuple, TypeVar

from slipway_operator.activities.kubeadm.actions import FromMirror, WithBinaries
from slipway_operator.agent.host import Host
from slipway_operator.agent.packages.apt import Apt
from slipway_operator.agent.packages.dnf import Dnf
from slipway_operator.agent.packages.manager import PackageManager

A = TypeVar("A", bound=WithBinaries)


class Owner(NamedTuple):
    manager: PackageManager
    package: str
    is_upgradable: bool
    """The package is laid out as upstream's, and the program that downloads it is there."""


async def kubelet_folder(host: Host) -> str:
    """Empty when the unit does not show it, as when it runs a script."""
    shown = await host.execute(["systemctl", "show", "kubelet", "--property=ExecStart"])
    match = re.search(r"(?:path=|argv\[\]=|[\s'\"])(/[\w./-]*)/kubelet(?=[\s'\"])", shown.output)
    return match[1] if match and host.path(f"{match[1]}/kubelet").is_file() else ""


async def located(action: A, host: Host) -> A:
    """The action, with this node's own folder."""
    folder = await kubelet_folder(host) if action.follow_systemd else ""
    return action.but(binary_dir=folder) if folder else action


async def kubelet_owner(action: WithBinaries, host: Host) -> Owner | None:
    # A package lists the file by its real path, not by way of /bin.
    file = f"/{host.path(action.binary('kubelet')).relative_to(host.root)}"
    managers: list[PackageManager] = [Apt(host)] if host.path("/var/lib/dpkg/status").exists() else []
    if any(host.path(database).is_dir() for database in ("/var/lib/rpm", "/usr/lib/sysimage/rpm")):
        managers.append(Dnf(host))
    for manager in managers:
        if package := await manager.owner_of(file):
            return Owner(manager, package, package == "kubelet" and bool(manager.program))
    return None


async def package_manager(action: FromMirror, host: Host) -> PackageManager | None:
    """None when this node gets plain binaries."""
    owner = await kubelet_owner(action, host) if action.use_packages else None
    return owner.manager if owner and owner.is_upgradable else None
