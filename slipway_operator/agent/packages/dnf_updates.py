"""Updates of the operating system with dnf 4 or dnf 5, from the node's own repositories and within its own locks."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from slipway_operator.agent.packages import config
from slipway_operator.agent.packages.choice import Installed, Offer, Resolved, Versions
from slipway_operator.agent.packages.config import through_proxy
from slipway_operator.agent.packages.dnf import PAST_HOLDS, QUERY, Dnf
from slipway_operator.agent.packages.manager import NO_RESTARTS
from slipway_operator.agent.packages.ordering import Order, of_rpm
from slipway_operator.agent.packages.updater import CANNOT_TELL, Barred, Download, Size, Updater
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.errors import BadInput
from slipway_operator.core.packages import belongs_to_kubernetes
from slipway_operator.core.text import some

_OF_RPM = "--queryformat=|%{NAME}|%{ARCH}|%{EPOCHNUM}:%{VERSION}-%{RELEASE}|\\n"
_OF_DNF = "--queryformat=|%{name}|%{arch}|%{epoch}:%{version}-%{release}|%{repoid} %{downloadsize} %{installsize}\\n"
_FOREIGN = ("i686", "i586", "i386", "s390", "armv7hl")
_BASE = {"kernel", "kernel-core", "kernel-uek", "glibc", "openssl", "openssl-libs", "systemd"}
"""A distribution that publishes advisories has had one for some of these. An added repository's do not count."""
_ADVISED = re.compile(r"(?m)\s(\S+)-([^\s-]+-[^\s-]+)\.([a-z]\w+)(?=\s+\d{4}-|\s*$)")
_IN_TABLE = re.compile(
    r"(?m)^(?P<heading>[A-Z].*)"
    r"|^ (?P<name>\S+)\s+(?P<arch>[a-z]\w+)\s+(?P<version>\S+-\S+)\s"
    r"|^ {2,}replacing +(?P<replaced>\S+)"
)
_CAUSES = r"(?m)^ *(?:Problem[ \d]*:|- |No match|Error: \S).*"


def _named(package: str, architecture: str) -> str:
    return f"{package}.{architecture}" if architecture in _FOREIGN else package


def _spec(name: str, version: str) -> str:
    package, _, architecture = name.rpartition(".")
    full = version if ":" in version else f"0:{version}"
    return f"{package}-{full}.{architecture}" if architecture in _FOREIGN else f"{name}-{full}"


def _specs(versions: Versions) -> list[str]:
    return [_spec(name, version) for name, version in sorted(versions.items())]


def _rows(output: str) -> list[tuple[str, str, list[str]]]:
    """Each package's name and version, and the rest of its line."""
    found = re.findall(r"(?m)^\|(\S+)\|(\w+)\|(?:0:)?(\S+)\|(.*)", output)
    return [(_named(package, arch), version, rest.split()) for package, arch, version, rest in found if arch != "src"]


def transaction_in(output: str) -> Resolved:
    """Reads the table that dnf shows before it asks."""
    versions: Versions = {}
    displaced = []
    heading = ""
    for row in _IN_TABLE.finditer(output):
        heading = row["heading"] or heading
        if row["name"] and heading.startswith(("Installing", "Upgrading", "Downgrading", "Reinstalling")):
            versions[_named(row["name"], row["arch"])] = row["version"].removeprefix("0:")
        elif row["name"] and heading.startswith("Removing"):
            displaced.append(row["name"])
        elif row["replaced"]:
            displaced.append(re.sub(r"\.(noarch|x86_64|aarch64|ppc64le|s390x)$", "", row["replaced"]))
    return Resolved(versions, displaced=[name for name in displaced if name not in versions])


class DnfUpdater(Dnf, Updater):
    @property
    def order(self) -> Order:
        return of_rpm

    async def architecture(self) -> str:
        return (await self._ask(["rpm", "--eval", "%{_arch}"])).split()[-1]

    async def inventory(self) -> dict[str, Installed]:
        found: dict[str, list[str]] = {}
        for name, version, _ in _rows(await self._ask([*QUERY, "--all", _OF_RPM])):
            found.setdefault(name, []).append(version)
        ordered = {name: sorted(versions, key=of_rpm) for name, versions in found.items()}
        return {name: Installed(versions[-1], beside=tuple(versions[:-1])) for name, versions in ordered.items()}

    def _dnf(self, scratch: str, *words: str) -> list[str]:
        theirs = [found[1] for source in self._versioned() if (found := re.match(r"\[(.+)\]", source.entry))]
        settings = ["install_weak_deps=0", "best=0", f"*.gpgkey=file://{scratch}/keys.asc"]
        settings += [f"{repository}.enabled=0" for repository in theirs]
        return [*through_proxy(self.host, scratch), self.program, *(f"--setopt={each}" for each in settings), *words]

    async def _refresh(self, scratch: str) -> None:
        """A new machine has its distribution's keys in files, and rpm gets them only at the first install."""
        texts = (config.read(self.host, file) for file in config.matching(self.host, self.source_files))
        named = [file for text in texts for file in re.findall(r"file://(/[^\s,]+)", re.sub("#.*", "", text))]
        await self._trust_own_keys(scratch, [], [re.sub(r"\$\{?\w+\}?", "*", file) for file in named])
        await self._ask(self._dnf(scratch, "--assumeyes", "--setopt=*.skip_if_unavailable=0", "--refresh", "makecache"))

    async def _available(self, scratch: str, *specs: str) -> list[tuple[str, str, list[str]]]:
        return _rows(await self._ask(self._dnf(scratch, *PAST_HOLDS, "repoquery", "--available", _OF_DNF, *specs)))

    async def _offers(self, scratch: str, names: Collection[str], *, security: bool) -> dict[str, Offer]:
        found: dict[str, set[str]] = {}
        for name, version, _ in await self._available(scratch):
            found.setdefault(name, set()).add(version)
        advised = await self._advised(scratch) if security else {}
        return {
            name: Offer(sorted(versions), max(versions, key=of_rpm), advised.get(name, ()))
            for name, versions in found.items()
            if name in names
        }

    async def _advised(self, scratch: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        listing = await self._ask(self._dnf(scratch, *PAST_HOLDS, "updateinfo", "list", "--all", "--security"))
        for package, version, architecture in _ADVISED.findall(listing):
            found.setdefault(_named(package, architecture), []).append(version)
        if not found.keys() & _BASE:
            raise ActionFailed(f"dnf finds no security advisories for this distribution, {CANNOT_TELL}")
        return found

    async def _would(self, argv: Sequence[str]) -> Resolved:
        """dnf exits with 1 both when it is told no and when it finds no way."""
        code, output = await self.host.execute(argv)
        if code and "Operation aborted" not in output:
            raise self._unsolvable(output, _CAUSES)
        return transaction_in(output)

    def _without(self, barred: Barred) -> list[str]:
        return [f"--exclude={_spec(name, version)}" for name, versions in barred.items() for version in versions]

    async def _free(self, scratch: str, barred: Barred) -> Versions:
        return (await self._would(self._dnf(scratch, "--assumeno", *self._without(barred), "upgrade"))).versions

    async def _resolve(self, scratch: str, targets: Versions, barred: Barred, *, past_holds: bool) -> Resolved:
        limits = PAST_HOLDS if past_holds else self._without(barred)
        return await self._would(self._dnf(scratch, "--assumeno", *limits, "install", *_specs(targets)))

    async def sizes(self, scratch: str, versions: Versions) -> dict[str, Size]:
        rows = await self._available(scratch, *_specs(versions))
        return {name: Size(int(rest[1]), int(rest[2])) for name, _, rest in rows if name in versions}

    async def download(self, scratch: str, versions: Versions, into: str) -> dict[str, str]:
        return await self._download_with("install", scratch, versions, into)

    async def _download_with(self, verb: str, scratch: str, versions: Versions, into: str) -> dict[str, str]:
        # Without keepcache, dnf deletes these files after its next transaction, whoever runs it.
        options = ["--assumeyes", *PAST_HOLDS, "--setopt=*.gpgcheck=0", "--setopt=keepcache=1"]
        options.append(f"--setopt=destdir={into}")
        await self._ask(self._dnf(scratch, *options, verb, "--downloadonly", *_specs(versions)))
        files = config.matching(self.host, [f"{into}/*.rpm"])
        rows = _rows(await self._ask([*QUERY, _OF_RPM, "--package", *files])) if files else []
        found = {
            name: file for file, (name, version, _) in zip(files, rows, strict=True) if versions.get(name) == version
        }
        sources = await self._available(scratch, *_specs(versions))
        unsigned = self._unsigned_repositories(scratch)
        for name in found.keys() - {name for name, _, rest in sources if rest[0] in unsigned}:
            try:
                await self._check_signature(scratch, found[name])
            except ActionFailed as error:
                message = f"{name} is not signed by a key that this node trusts ({error}). Add it with rpm --import"
                raise ActionFailed(message, output=error.output) from None
        return found

    async def package_again(self, scratch: str, name: str, version: str, files: str, into: str) -> str:
        """rpm cannot make a package again from what it has installed, so this one must come from a repository."""
        with suppress(ActionFailed):
            if scratch:
                return (await self._download_with("reinstall", scratch, {name: version}, into)).get(name, "")
        return ""

    def at_risk(self, names: Sequence[str]) -> Sequence[str]:
        """rpm sets an edited file aside, unless its package says noreplace."""
        return names

    async def install_downloads(
        self, work: Work, name: str, downloads: Sequence[Download], before: Mapping[str, Installed]
    ) -> None:
        """dnf does nothing for a package that rpm lists, even if it was cut short or its old version is listed too."""
        listed = [each for each in downloads if each.name in before and before[each.name].version == each.new]
        kinds = ("installonlypkg(kernel)", "installonlypkg(kernel-module)")
        _, output = await self.host.execute([*QUERY, _OF_RPM, "--whatprovides", *kinds])
        kernels = {package for package, _, _ in _rows(output)}
        for verb, are_kernels in (("upgrade", False), ("reinstall", True)):
            if files := [each.file for each in listed if (each.name in kernels) == are_kernels]:
                mend = ["rpm", f"--{verb}", "--replacepkgs", "--nodeps", "--nosignature", *files]
                await work.run(f"{verb}-{name}", [*NO_RESTARTS, *mend])
        if files := [each.file for each in downloads if each not in listed]:
            # A package of a module goes in only with its repository's index. Some plugins call their vendor's servers.
            settings = ("*.skip_if_unavailable=1", "localpkg_gpgcheck=0", "install_weak_deps=0")
            dnf = [self.program, "--cacheonly", "--noplugins", PAST_HOLDS[0], *(f"--setopt={s}" for s in settings)]
            rehearse = partial(self._rehearse, [*dnf, "--assumeno", "install", *files], downloads)
            await work.remember(f"tried-{name}", rehearse)
            await work.run(name, [*NO_RESTARTS, *dnf, "--assumeyes", "install", *files])

    async def _rehearse(self, argv: Sequence[str], downloads: Sequence[Download]) -> str:
        """The node may have changed since the download."""
        try:
            resolved = await self._would(argv)
        except BadInput as error:
            raise ActionFailed(f"the downloads no longer fit this node: {error}") from None
        others = resolved.versions.keys() - {each.name for each in downloads}
        if others := others | set(filter(belongs_to_kubernetes, resolved.displaced)):
            raise ActionFailed(f"the downloads no longer fit this node: they would now change {some(others)} too")
        return ""
