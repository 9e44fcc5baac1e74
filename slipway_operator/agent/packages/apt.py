"""apt and dpkg."""

import re
from collections.abc import Sequence

from slipway_operator.agent.packages import config, manager, signing_keys
from slipway_operator.agent.packages.config import Source, through_proxy, without_logins
from slipway_operator.agent.packages.holds import move_pins
from slipway_operator.agent.packages.manager import NO_RESTARTS, Mover, PackageManager
from slipway_operator.agent.packages.signing_keys import KEY_TROUBLE, Key, KeyRefused
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.versions import Version

_EXACTLY_THESE = (
    *("install", "--yes", "--reinstall", "--no-remove", "--no-install-recommends"),
    *("--ignore-hold", "--allow-change-held-packages", "--allow-downgrades"),
    "--option=APT::Solver=internal",  # The solver of apt 3 never upgrades a held dependency, whatever it is told.
)
UNATTENDED = ("DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1", "UCF_FORCE_CONFFOLD=1")
_NOWHERE = "/dev/null"
_TRUSTED_PARTS = "/etc/apt/trusted.gpg.d"
_TRUSTED = ("/etc/apt/trusted.gpg", f"{_TRUSTED_PARTS}/*.gpg", f"{_TRUSTED_PARTS}/*.asc")
_PINS = ("/etc/apt/preferences", "/etc/apt/preferences.d/*")


def apt_get(settings: dict[str, str]) -> list[str]:
    """apt-get without its cache files, which describe the node's own sources. It waits if a lock is taken."""
    patience = f"{manager.LOCK_PATIENCE.total_seconds():.0f}"
    settings = {"Dir::Cache::pkgcache": "", "Dir::Cache::srcpkgcache": "", "DPkg::Lock::Timeout": patience, **settings}
    return ["apt-get", "--quiet", *(f"--option={key}={value}" for key, value in settings.items())]


def _signed_by(source: Source) -> list[str]:
    """The keyrings that the entry names. One with its key inline is its own keyring."""
    if "BEGIN PGP" in source.entry:
        return [source.file]
    named = re.findall(r"(?mi)signed-by=([^\s\]]+)|^Signed-By:(.*(?:\n[ \t].*)*)", source.entry)
    return [word for each in named for word in re.split(r"[\s,]+", "".join(each)) if word.startswith("/")]


class Apt(PackageManager):
    name = "apt"
    format = "deb"
    source_files = ("/etc/apt/sources.list", "/etc/apt/sources.list.d/*.list", "/etc/apt/sources.list.d/*.sources")
    programs = ("apt-get",)
    lock_files = ("/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock", "/var/cache/apt/archives/lock")
    file_name = r"(?P<package>[^_]+)_(\d+%3a)?(?P<version>[^_]+)_.*"
    list_installed = ("dpkg-query", "--listfiles")
    list_download = ("dpkg-deb", "--contents")
    verify = ("dpkg", "--verify")

    async def owner_of(self, file: str) -> str:
        code, output = await self.host.execute(["dpkg-query", "--search", file])
        match = re.search(rf"^([\w.+-]+)(:\w+)?: {re.escape(file)}$", output, re.MULTILINE)
        return match[1] if match and not code else ""

    async def installed(self, package: str) -> str:
        shown = "--showformat=${db:Status-Status} ${Version}"
        code, output = await self.host.execute(["dpkg-query", "--show", shown, package])
        return re.split("[ :]", output)[-1] if not code and output.startswith("installed") else ""

    async def diversions(self) -> dict[str, str]:
        return dict(re.findall(r"diversion of (\S+) to (\S+)", await self._ask(["dpkg-divert", "--list"])))

    def _entries(self, file: str, text: str) -> list[str]:
        return re.split(r"\n\s*\n", text) if file.endswith(".sources") else text.splitlines()

    def _hold_files(self) -> dict[str, Mover]:
        """apt passes over a file with another ending, such as a backup."""
        return {file: move_pins for file in config.matching(self.host, _PINS) if re.search(r"(/[\w-]+|\.pref)$", file)}

    def _key_files(self, source: Source) -> list[str]:
        return _signed_by(source) or config.matching(self.host, _TRUSTED)

    async def _served_key(self, scratch: str, source: Source) -> tuple[str, bytes]:
        """apt's own downloader knows the node's proxy, its certificates and its logins."""
        url = f"{source.url}/Release.key"
        into = f"{scratch}/key-{source.minor}"
        await self._ask([*through_proxy(self.host, scratch), "/usr/lib/apt/apt-helper", "download-file", url, into])
        return url, self.host.path(into).read_bytes()

    def _how_to_trust(self, source: Source | None, key_url: str) -> tuple[str, str]:
        keyring = next(iter(_signed_by(source) if source else ()), f"{_TRUSTED_PARTS}/kubernetes.asc")
        if keyring.endswith(".sources"):
            return keyring, f"put what this prints into its Signed-By: curl -fsSL {key_url} | sed 's/^$/./; s/^/ /'"
        decode = "gpg --dearmor" if self.host.path("/usr/bin/gpg").exists() else "sed '1,/^$/d; /^[=-]/d' | base64 -d"
        decoded = "" if keyring.endswith(".asc") else f" | {decode}"
        return keyring, f"run on the node: curl -fsSL {key_url}{decoded} > {keyring}"

    async def _prepare(self, scratch: str, source: Source | None, url: str, keys: list[Key]) -> list[str]:
        for folder in ("lists/partial", "archives/partial", "sources", "pins"):
            self.host.path(f"{scratch}/{folder}").mkdir(parents=True)
        settings = {"Dir::State::lists": f"{scratch}/lists", "Dir::Cache::archives": f"{scratch}/archives"}
        proxied = through_proxy(self.host, scratch)
        if not source and not url:
            # Some other repository may be broken. The download tells whether that matters.
            _, output = await self.host.execute([*proxied, *apt_get(settings), "update"])
            for line in without_logins(self.host, output).splitlines():
                ours = any(without_logins(self.host, each.url) in line for each in self._sources())
                if ours and (trouble := KEY_TROUBLE.search(line)):
                    raise KeyRefused(trouble[0], output=line)
            return [*proxied, *apt_get(settings)]
        entry = re.sub(r"(?mi)^Enabled:.*\n?", "", source.entry) if source else f"deb {url} /"
        for keyring in config.matching(self.host, self._key_files(source) if source else ()):
            own = self.host.path(keyring).read_bytes()
            if (renewed := signing_keys.renewed(own, keys)) != own:
                copy = f"{scratch}/keys/{keyring.replace('/', '_')}"
                self.host.write(copy, renewed, 0o644)
                entry = entry.replace(keyring, copy)
                settings |= {"Dir::Etc::Trusted": f"{scratch}/none.gpg", "Dir::Etc::TrustedParts": f"{scratch}/keys"}
        ending = source.file.rpartition(".")[2] if source else "list"
        self.host.write(
            f"{scratch}/sources/kubernetes.{ending}", signing_keys.renewed(config.encoded(f"{entry}\n"), keys)
        )
        settings |= {"Dir::Etc::SourceList": _NOWHERE, "Dir::Etc::SourceParts": f"{scratch}/sources"}
        # A pin on a dependency would keep out the version that the new kubelet needs.
        settings |= {"Dir::Etc::Preferences": _NOWHERE, "Dir::Etc::PreferencesParts": f"{scratch}/pins"}
        await self._ask([*proxied, *apt_get(settings | {"APT::Update::Error-Mode": "any"}), "update"])
        return [*proxied, *apt_get(settings)]

    async def _download(self, scratch: str, command: list[str], packages: Sequence[str], version: Version) -> None:
        wanted = [f"{package}={str(version)[1:]}-*" for package in packages]
        await self._ask([*command, *_EXACTLY_THESE, "--download-only", *wanted])

    def _unpack(self, file: str, into: str) -> list[str]:
        return ["dpkg-deb", "--extract", file, into]

    async def _install(self, work: Work, name: str, downloads: Sequence[str]) -> None:
        """Installing a held package lifts its hold, so the holds are noted first and put back afterwards."""
        held = (await work.remember("holds", lambda: work.probe("apt-mark", "showhold"))).split()
        ours = [package for package in held if any(f"/{package}_" in file for file in downloads)]
        settings = {
            "Dir::Etc::SourceList": _NOWHERE,
            "Dir::Etc::SourceParts": _NOWHERE,
            "DPkg::Options::": "--force-confold",
        }
        try:
            await work.run(name, [*NO_RESTARTS, *UNATTENDED, *apt_get(settings), *_EXACTLY_THESE, *downloads])
        except ActionFailed:
            await self._hold(work, f"{name}-failed-{work.attempt}", ours)
            raise
        await self._hold(work, name, ours)

    async def _hold(self, work: Work, name: str, packages: Sequence[str]) -> None:
        lifted = set(packages) - set((await work.probe("apt-mark", "showhold")).split())
        if lifted:
            await self.wait_for_locks(work.tell)
            await work.run(f"hold-{name}", ["apt-mark", "hold", *sorted(lifted)])
