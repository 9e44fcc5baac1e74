"""One resource's downloads on this node, with the way back for its container runtime."""

import shutil
from contextlib import suppress
from pathlib import Path

from slipway_operator.agent.containerd_versions import Reading
from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.packages.updater import Download
from slipway_operator.agent.runtime import Runtime
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.model import Model
from slipway_operator.core.packages import PackageUpdates

UPDATES = f"{STATE}/updates"
_MOST_OTHERS = 3
"""A node cannot tell a resource that waits for its turn from one that was cancelled."""


class Fetched(Model):
    updates: PackageUpdates
    downloads: list[Download] = []
    runtime: Runtime | None = None
    """Only if some of the downloads are the runtime's."""
    way_back: list[Download] = []
    """From the new version of each of the runtime's packages to the old. One without a file has only its copies."""
    old_runtime: Reading | None = None
    edited: list[str] = []
    """The files of the runtime's old packages that someone had changed or removed."""
    unsure: list[str] = []
    """Packages whose install was begun and not seen to end, so that their listed version proves nothing."""
    is_installed: bool = False


class Store:
    def __init__(self, host: Host, owner_uid: str) -> None:
        self._host = host
        self.folder = f"{UPDATES}/{owner_uid}"
        self.downloads = f"{self.folder}/downloads"
        self._index = f"{self.folder}/fetched.json"

    def kept(self, package: str, version: str) -> str:
        """The folder for an old package of the runtime."""
        return f"{self.folder}/kept/{package}-{version.replace(':', '_')}"

    def find(self) -> Fetched | None:
        content = self._host.read(self._index)
        return Fetched.model_validate_json(content) if content else None

    def read(self) -> Fetched:
        if fetched := self.find():
            return fetched
        raise ActionFailed(f"the downloads in {self.folder} are gone. Skip this node, or cancel and start again")

    def write(self, fetched: Fetched) -> Fetched:
        self._host.write(self._index, fetched.model_dump_json().encode())
        return fetched

    def begin(self) -> None:
        """The index is written last, so a fetch that is cut short leaves nothing to install."""
        self._host.path(UPDATES).mkdir(parents=True, exist_ok=True, mode=0o700)
        self._host.path(self.downloads).mkdir(parents=True, exist_ok=True)
        self._host.path(self._index).unlink(missing_ok=True)
        ranked = sorted(self._others(), key=lambda each: (any(each.glob("downloads/*")), each.stat().st_mtime))
        for folder in ranked[:-_MOST_OTHERS]:
            shutil.rmtree(folder, ignore_errors=True)

    def keep_only(self, downloads: list[Download]) -> None:
        wanted = {self._host.path(each.file) for each in downloads}
        for file in set(self._host.path(self.downloads).glob("*")) - wanted:
            shutil.rmtree(file) if file.is_dir() else file.unlink()

    def clear_finished(self) -> None:
        """For the holder of the node's lock: those that installed before it will not ask for their runtime back."""
        for folder in self._others():
            with suppress(ValueError):
                if (other := Store(self._host, folder.name).find()) and other.is_installed:
                    shutil.rmtree(folder)

    def _others(self) -> list[Path]:
        return [each for each in self._host.path(UPDATES).iterdir() if each != self._host.path(self.folder)]
