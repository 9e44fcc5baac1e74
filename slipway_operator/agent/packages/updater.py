"""What apt and dnf have in common when they update the operating system's packages."""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from slipway_operator.agent.kubelet import variables_in
from slipway_operator.agent.packages import edits
from slipway_operator.agent.packages.choice import Choice, Installed, Offer, Resolved, Versions
from slipway_operator.agent.packages.config import without_logins
from slipway_operator.agent.packages.edits import Edit
from slipway_operator.agent.packages.manager import PackageManager
from slipway_operator.agent.packages.ordering import Order
from slipway_operator.agent.work import ActionFailed, Tell, Work
from slipway_operator.core.errors import BadInput
from slipway_operator.core.packages import KUBERNETES, SECURITY, PackageChange, PackageUpdates, Pins, named_in
from slipway_operator.core.text import last_lines

Barred = Mapping[str, Sequence[str]]
CANNOT_TELL = "so it cannot tell security updates from others. Ask for all, or name the packages"


class Size(NamedTuple):
    download: int
    installed: int


class Download(PackageChange):
    file: str
    is_named: bool = False
    is_exact: bool = False
    """Its version was named, so it goes past a hold, and may be older than the node's."""


class Updater(PackageManager):
    """A package of another architecture than the node's is named as its manager does: libc6:i386, or glibc.i686."""

    @property
    @abstractmethod
    def order(self) -> Order: ...

    @abstractmethod
    async def architecture(self) -> str: ...

    @abstractmethod
    async def inventory(self) -> dict[str, Installed]: ...

    @abstractmethod
    async def _refresh(self, scratch: str) -> None:
        """Fails if any repository does, but for Kubernetes' own, from which nothing is taken here."""

    @abstractmethod
    async def _offers(self, scratch: str, names: Collection[str], *, security: bool) -> dict[str, Offer]: ...

    @abstractmethod
    async def _free(self, scratch: str, barred: Barred) -> Versions:
        """What a plain upgrade would install."""

    @abstractmethod
    async def _resolve(self, scratch: str, targets: Versions, barred: Barred, *, past_holds: bool) -> Resolved: ...

    @abstractmethod
    async def sizes(self, scratch: str, versions: Versions) -> dict[str, Size]: ...

    @abstractmethod
    async def download(self, scratch: str, versions: Versions, into: str) -> dict[str, str]:
        """Gives each package's file, with its signature checked. A file that is there already is used again."""

    @abstractmethod
    async def package_again(self, scratch: str, name: str, version: str, files: str, into: str) -> str:
        """The installed package as a file, or nothing. `files` is a folder with copies of what it installed."""

    @abstractmethod
    def at_risk(self, names: Sequence[str]) -> Sequence[str]:
        """Those of the packages whose edited configuration files an install may overwrite."""

    @abstractmethod
    async def install_downloads(
        self, work: Work, name: str, downloads: Sequence[Download], before: Mapping[str, Installed]
    ) -> None:
        """Needs no network, and moves no other package. It also mends what an interrupted install has left."""

    async def system(self) -> str:
        release = variables_in(self.host, "/usr/lib/os-release") | variables_in(self.host, "/etc/os-release")
        number = release.get("VERSION_ID") or release.get("VERSION_CODENAME")
        return "-".join(filter(None, (release.get("ID", "linux"), number, await self.architecture())))

    async def files_of(self, names: Sequence[str]) -> list[str]:
        return re.findall(r"(?m)^/.*", await self._ask([*self.list_installed, *names])) if names else []

    async def altered(self, names: Sequence[str]) -> dict[str, Edit]:
        """The files of these installed packages that someone has changed or removed."""
        verified = (await self.host.execute([*self.verify, *names])).output if names else ""
        return {each.file: each for each in edits.compare(self.host, "", verified, "").edits}

    def explained(self, error: ActionFailed) -> ActionFailed:
        """A failed install's command line is a long list of files, and the cause is in its output."""
        if error.exit_code is None:
            return error
        lines = re.findall(r"(?m)^(?: .* : (?:Pre)?Depends: |dpkg: error|E: |[Ee]rror).*", error.output)
        cause = "; ".join(each.strip().rstrip(".:") for each in lines[:3])[:500] or last_lines(error.output, 1, 300)
        message = f"{self.name} could not install the packages: {cause}"
        return ActionFailed(message, exit_code=error.exit_code, output=error.output)

    async def updates(self, scratch: str, wanted: list[str], pins: Pins, tell: Tell) -> PackageUpdates:
        await self.wait_for_locks(tell)
        tell(f"{self.name} to refresh its indexes")
        try:
            await self._refresh(scratch)
        except ActionFailed as error:
            message = f"{self.name} cannot refresh its indexes: {error}. Mend that repository, or turn it off"
            raise ActionFailed(message, output=error.output) from None
        system = await self.system()
        # Pins are what other nodes have said, and their names go on a command line.
        ours = {name: pin for name, pin in pins.get(system, {}).items() if re.fullmatch(r"\w[\w.+:-]*", name)}
        installed = await self.inventory()
        names = {*installed, *ours, *named_in(wanted), *KUBERNETES}
        offers = await self._offers(scratch, names, security=SECURITY in wanted)
        choice = Choice(wanted, ours, installed, offers, self.order)
        try:
            changes = await self._changes(scratch, choice)
        except BadInput as error:
            raise ActionFailed(f"{self.name} cannot update {', '.join(wanted)}: {error}") from None
        changed = {each.name: each.new for each in changes}
        return PackageUpdates(
            system=system, changes=changes, kept_back=choice.kept_back(changed), unchanged=choice.unchanged(changed)
        )

    async def _changes(self, scratch: str, choice: Choice) -> list[PackageChange]:
        barred = choice.barred()
        free = await self._free(scratch, barred)
        targets = choice.targets(free)
        resolved = Resolved({})
        while targets:
            resolved = await self._resolve(scratch, targets, barred, past_holds=bool(choice.exact))
            if choice.strays(resolved).keys() <= targets.keys():
                break
            targets |= choice.strays(resolved)
        return choice.changes(resolved, free)

    def _unsolvable(self, output: str, causes: str) -> BadInput:
        """`causes` finds the lines that name the packages at fault."""
        lines = re.findall(causes, output) or output.strip().splitlines()[-1:]
        cause = without_logins(self.host, "; ".join(" ".join(line.split()) for line in lines[:4]))[:600]
        return BadInput(f"{cause}. Slipway moves no package of Kubernetes, and a held one only if you name its version")
