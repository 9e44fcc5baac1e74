"""Updates of the operating system with apt, from the node's own sources and within its own pins."""

import asyncio
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from slipway_operator.agent.packages import config, manager
from slipway_operator.agent.packages.apt import UNATTENDED, Apt, apt_get
from slipway_operator.agent.packages.choice import Installed, Offer, Resolved, Versions
from slipway_operator.agent.packages.config import through_proxy
from slipway_operator.agent.packages.manager import NO_RESTARTS
from slipway_operator.agent.packages.ordering import Order, of_dpkg
from slipway_operator.agent.packages.updater import CANNOT_TELL, Barred, Download, Size, Updater
from slipway_operator.agent.work import ActionFailed, Work

_LITERALLY = "--option=APT::Cmd::Pattern-Only=true"
"""Otherwise a name that apt does not know, and that has a dot or a plus, is taken for a regular expression."""
_UNPHASED = "--option=APT::Get::Never-Include-Phased-Updates=true"
"""Ubuntu gives a new update to a random share of machines at first, so nodes would disagree."""
_IS_SECURITY = re.compile(r"\b[an]=[^,\s]*-security\b|\bl=Debian-Security\b")
_USUAL_PRIORITY = 500
_CONTROL_FILES = ("preinst", "postinst", "prerm", "postrm", "config", "templates", "triggers", "shlibs", "md5sums")


def _pairs(versions: Versions) -> list[str]:
    return [f"{name}={version}" for name, version in sorted(versions.items())]


def _simulated(output: str) -> Resolved:
    versions = dict(re.findall(r"(?m)^Inst (\S+) (?:\[\S+\] )?\((\S+)", output))
    return Resolved(versions, re.findall(r"(?m)^(?:Remv|Purg) (\S+)", output))


class AptUpdater(Apt, Updater):
    _architecture = ""

    @property
    def order(self) -> Order:
        return of_dpkg

    async def architecture(self) -> str:
        self._architecture = self._architecture or (await self._ask(["dpkg", "--print-architecture"])).split()[-1]
        return self._architecture

    async def _named(self, package: str, architecture: str) -> str:
        return package if architecture in ("all", await self.architecture()) else f"{package}:{architecture}"

    async def inventory(self) -> dict[str, Installed]:
        shown = "--showformat=${db:Status-Abbrev}|${Package}|${Architecture}|${Version}\\n"
        rows = re.findall(r"(?m)^(\w)([^nc])(.)\|(.+)\|(.+)\|(.+)$", await self._ask(["dpkg-query", "--show", shown]))
        return {
            await self._named(package, architecture): Installed(version, wish == "h", state + error == "i ")
            for wish, state, error, package, architecture, version in rows
        }

    async def _refresh(self, scratch: str) -> None:
        self.host.path(f"{scratch}/sources").mkdir()
        left_out = {source.entry for source in self._versioned()}
        for number, file in enumerate(config.matching(self.host, self.source_files)):
            entries = [each for each in self._entries(file, config.read(self.host, file)) if each not in left_out]
            copy = f"{scratch}/sources/{number}-{file.rpartition('/')[2]}"
            self.host.write(copy, config.encoded("\n\n".join(entries) + "\n"))
        settings = {"Dir::Etc::SourceList": "/dev/null", "Dir::Etc::SourceParts": f"{scratch}/sources"}
        settings |= {"APT::Get::List-Cleanup": "false", "APT::Update::Error-Mode": "any"}
        deadline = time.monotonic() + manager.LOCK_PATIENCE.total_seconds()
        while True:
            try:
                await self._ask([*through_proxy(self.host, scratch), *apt_get(settings), "update"])
                return
            except ActionFailed as error:
                # apt waits for dpkg's lock, but not for that of its indexes.
                if "Could not get lock" not in error.output or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)

    async def _offers(self, scratch: str, names: Collection[str], *, security: bool) -> dict[str, Offer]:
        urgent = await self._security_indexes() if security else set()
        found = {}
        listing = await self._ask(["apt-cache", _LITERALLY, "policy", *sorted(names)])
        for name, table in re.findall(r"(?m)^(\S+):\n((?: .*\n?)+)", listing):
            places = {
                version: re.findall(r"(?m)^ +(-?\d+) (\S+ .*Packages)$", lines)
                for version, lines in re.findall(r"(?m)^ (?:\*\*\*|   ) (\S+) -?\d+.*\n((?: {6}.*\n?)*)", table)
            }
            versions = [version for version, indexes in places.items() if indexes]
            candidate = re.findall(r"Candidate: (\d\S*)", table)
            usual = [each for each in versions if any(int(rank) >= _USUAL_PRIORITY for rank, _ in places[each])]
            fixes = [each for each in versions if any(index in urgent for _, index in places[each])]
            if versions and name in names:
                found[name] = Offer(versions, max([*usual, *candidate], key=of_dpkg, default=""), fixes)
        return found

    async def _security_indexes(self) -> set[str]:
        indexes = re.findall(r"(?m)^ *-?\d+ (.*Packages)\n +release (.*)", await self._ask(["apt-cache", "policy"]))
        if found := {index for index, release in indexes if _IS_SECURITY.search(release)}:
            return found
        raise ActionFailed(f"apt has no source here whose suite ends in -security, {CANNOT_TELL}")

    def _simulation(self, scratch: str, barred: Barred) -> list[str]:
        """The first pin that fits a version counts, and apt reads this file before the folder of the node's others."""
        pins = [f"Package: {name}\nPin: version {each}\nPin-Priority: -1\n" for name in barred for each in barred[name]]
        own = self.host.read("/etc/apt/preferences") or b""
        self.host.write(f"{scratch}/preferences", "\n".join([*pins, ""]).encode() + own)
        preferences = f"--option=Dir::Etc::Preferences={scratch}/preferences"
        return ["apt-get", "--quiet", "--simulate", "--no-install-recommends", _LITERALLY, preferences]

    async def _free(self, scratch: str, barred: Barred) -> Versions:
        upgrade = [*self._simulation(scratch, barred), _UNPHASED, "upgrade", "--with-new-pkgs"]
        return _simulated(await self._ask(upgrade)).versions

    async def _resolve(self, scratch: str, targets: Versions, barred: Barred, *, past_holds: bool) -> Resolved:
        """`barred` keeps every held package but those that are named with a version."""
        argv = [*self._simulation(scratch, barred), "--ignore-hold", "install", *_pairs(targets)]
        code, output = await self.host.execute(argv)
        if code:
            raise self._unsolvable(output, r"(?m)^ .*(?:Depends|Breaks|Conflicts): .*")
        return _simulated(output)

    async def sizes(self, scratch: str, versions: Versions) -> dict[str, Size]:
        found = {}
        for stanza in (await self._ask(["apt-cache", "show", *_pairs(versions)])).split("\n\n"):
            if "Size" in (fields := dict(re.findall(r"(?m)^([\w-]+): (.*)", stanza))):
                name = await self._named(fields["Package"], fields["Architecture"])
                found[name] = Size(int(fields["Size"]), int(fields.get("Installed-Size", 0)) * 1024)
        return found

    async def download(self, scratch: str, versions: Versions, into: str) -> dict[str, str]:
        inside = [*through_proxy(self.host, scratch), "env", f"--chdir={into}"]
        await self._ask([*inside, "apt-get", "--quiet", "download", *_pairs(versions)])
        found = {}
        for file in config.matching(self.host, [f"{into}/*.deb"]):
            package, version, architecture = file.rpartition("/")[2].removesuffix(".deb").split("_")
            if versions.get(name := await self._named(package, architecture)) == version.replace("%3a", ":"):
                found[name] = file
        return found

    async def package_again(self, scratch: str, name: str, version: str, files: str, into: str) -> str:
        """Debian's mirrors drop a version when the next comes, so the package is built from what dpkg has kept of it.

        It has no configuration files. dpkg then leaves the node's alone, and still knows which of them were edited.
        """
        status = await self._ask(["dpkg-query", "--status", name])
        control = re.sub(r"(?m)^(Status|Config-Version|Conffiles|Triggers-\w+):.*\n( .*\n)*", "", status)
        self.host.write(f"{files}/DEBIAN/control", control[control.index("Package: ") :].encode(), 0o644)
        self.host.path(f"{files}/DEBIAN").chmod(0o755)
        for kind in _CONTROL_FILES:
            for stem in (name, f"{name}:{await self.architecture()}"):
                self.host.copy(f"/var/lib/dpkg/info/{stem}.{kind}", f"{files}/DEBIAN/{kind}")
        file = f"{into}/{name}_{version.replace(':', '%3a')}_kept.deb"
        await self._ask(["dpkg-deb", "--root-owner-group", "-Znone", "--build", files, file])
        return file

    def at_risk(self, names: Sequence[str]) -> Sequence[str]:
        return ()

    async def install_downloads(
        self, work: Work, name: str, downloads: Sequence[Download], before: Mapping[str, Installed]
    ) -> None:
        was_cut_short = config.matching(self.host, ["/var/lib/dpkg/updates/[0-9]*"])
        if was_cut_short or not all(each.is_whole for each in before.values()):
            with suppress(ActionFailed):  # A package that is half unpacked fails here, and is mended by the install.
                finish = ["dpkg", "--force-confold", "--configure", "--pending"]
                await work.run(f"finish-{name}", [*NO_RESTARTS, *UNATTENDED, *finish])
        await self._install(work, name, [each.file for each in downloads])
        # apt takes a file for something that a person wants, and so would never clear away an old kernel.
        if needed := [each.name for each in downloads if not each.old and not each.is_named]:
            await self.wait_for_locks(work.tell)
            await work.run(f"mark-{name}", ["apt-mark", "auto", *needed])
