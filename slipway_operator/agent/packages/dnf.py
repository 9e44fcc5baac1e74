"""dnf 4, dnf 5 and rpm."""

import re
from collections.abc import Sequence
from configparser import ConfigParser, Error
from contextlib import suppress

from slipway_operator.agent.downloads import proxy_for, read
from slipway_operator.agent.packages import config, signing_keys
from slipway_operator.agent.packages.config import Source, through_proxy
from slipway_operator.agent.packages.holds import keep_excludes, move_lock_list, move_lock_table
from slipway_operator.agent.packages.manager import NO_RESTARTS, Mover, PackageManager
from slipway_operator.agent.packages.signing_keys import Key
from slipway_operator.agent.work import Work
from slipway_operator.core.versions import Version

_CONFIG = "/etc/dnf/dnf.conf"
_AUTHORITIES = "/etc/pki/tls/certs/ca-bundle.crt"
_IN_RPM = "rpm's "
QUERY = ("rpm", "--query", "--nosignature")
"""A newer rpm complains of an expired key whenever it reads a package that the key has signed."""
_SETTINGS = ("keepcache=1", "install_weak_deps=0", "*.gpgcheck=0")
PAST_HOLDS = (
    "--setopt=disable_excludes=all,*",  # dnf 4's word, and dnf 5's, which switches its version locks off too.
    "--disableplugin=versionlock,expired-pgp-keys",
)


class Dnf(PackageManager):
    name = "dnf"
    format = "rpm"
    source_files = ("/etc/yum.repos.d/*.repo",)
    programs = ("dnf", "dnf5")
    lock_files = (
        "/var/lib/rpm/.rpm.lock",
        "/usr/lib/sysimage/rpm/.rpm.lock",
        "/usr/lib/sysimage/libdnf5/system-repo.lock",
        "/run/dnf/rpmtransaction.lock",
    )
    file_name = r"(?P<package>.+)-(?P<version>[^-]+-[^-]+)\.\w+\.rpm"
    list_installed = (*QUERY, "--list")
    list_download = (*QUERY, "--list", "--package")
    verify = ("rpm", "--verify", "--nosignature", "--nodeps", "--noscripts")

    async def owner_of(self, file: str) -> str:
        code, output = await self.host.execute([*QUERY, "--queryformat=%{NAME}", "--file", file])
        return "" if code else output.split()[-1]

    async def installed(self, package: str) -> str:
        code, output = await self.host.execute([*QUERY, "--queryformat=%{VERSION}-%{RELEASE}", package])
        return "" if code else output.split()[-1]

    def _entries(self, file: str, text: str) -> list[str]:
        return re.split(r"(?m)^(?=\[)", text)

    def _hold_files(self) -> dict[str, Mover]:
        plugin = self._configured("/etc/dnf/plugins/versionlock.conf")
        lock_list = plugin.get("main", "locklist", fallback="/etc/dnf/plugins/versionlock.list")
        movers: dict[str, Mover] = dict.fromkeys((_CONFIG, *self.source_files), keep_excludes)
        movers |= {lock_list: move_lock_list, "/etc/dnf/versionlock.toml": move_lock_table}
        return {file: mover for pattern, mover in movers.items() for file in config.matching(self.host, [pattern])}

    def _configured(self, *patterns: str) -> ConfigParser:
        parser = ConfigParser(strict=False, interpolation=None)
        for file in config.matching(self.host, patterns):
            with suppress(Error):  # dnf itself says what is wrong with the file.
                parser.read_string(config.read(self.host, file))
        return parser

    def _key_files(self, source: Source) -> list[str]:
        return re.findall(r"file://(/[^\s,]+)", re.sub("#.*", "", source.entry))

    async def _keyrings(self) -> dict[str, bytes]:
        shown = "--queryformat=<%{NAME}-%{VERSION}-%{RELEASE}>%{DESCRIPTION}\\n"
        _, output = await self.host.execute([*QUERY, shown, "gpg-pubkey"])
        _, *parts = re.split(r"(?m)^<(gpg-pubkey-\S+?)>", output)
        imported = {_IN_RPM + name: block.encode() for name, block in zip(parts[::2], parts[1::2], strict=True)}
        return await super()._keyrings() | imported

    async def _served_key(self, scratch: str, source: Source) -> tuple[str, bytes]:
        named = re.search(r"(?m)^gpgkey\s*=.*?(https?://[^\s,]+)", source.entry)
        url = f"{source.url}/repodata/repomd.xml.key"
        url = named[1] if named and not named[1].endswith("/repomd.xml.key") else url
        own = re.findall(r"(?m)^proxy\s*=\s*(http\S+)", source.entry)
        proxy = own[0] if own else self._configured(_CONFIG).get("main", "proxy", fallback="")
        bundle = "".join(config.read(self.host, file) for file in config.matching(self.host, [_AUTHORITIES]))
        ca = re.sub("#.*", "", bundle).strip()  # Python takes only ASCII, and the comments hold the authorities' names.
        return url, await read(url, ca, proxy or proxy_for(url, self.host))

    def _how_to_trust(self, source: Source | None, key_url: str) -> tuple[str, str]:
        return "rpm's keyring", f"run on the node: rpm --import {key_url}"

    async def _renew(self, work: Work, keyring: str, keys: list[Key]) -> None:
        if not keyring.startswith(_IN_RPM):
            await super()._renew(work, keyring, keys)
            return
        package = keyring.removeprefix(_IN_RPM)
        file = work.note_file(package)
        self.host.write(file, f"{signing_keys.armoured(keys)}\n".encode())
        await work.run(f"import-{package}", ["rpm", "--import", file])
        # Only the newest rpm updates a key that it has. An older one ignores the copy, or keeps it beside the old.
        if keyring in await self.keys_to_renew():
            await work.run(f"erase-{package}", ["rpm", "--erase", "--allmatches", package])
        if keyring not in await self._keyrings():
            await work.run(f"import-again-{package}", ["rpm", "--import", file])

    async def _trust_own_keys(self, scratch: str, keys: list[Key], files: Sequence[str] = ()) -> None:
        """Left to check signatures, dnf would import any key that `gpgkey` names. It is offered only the node's."""
        in_files = [self.host.path(file).read_bytes() for file in config.matching(self.host, files)]
        own = [key for each in (*(await self._keyrings()).values(), *in_files) for key in signing_keys.keys_in(each)]
        trusted = dict.fromkeys(signing_keys.newest(key, [*own, *keys]) for key in own)
        self.host.write(f"{scratch}/keys.asc", "".join(f"{signing_keys.armoured([key])}\n" for key in trusted).encode())
        # rpm goes on past a key that it will not take, such as one that has expired.
        await self.host.execute([*_rpmkeys(scratch), "--import", f"{scratch}/keys.asc"])

    async def _prepare(self, scratch: str, source: Source | None, url: str, keys: list[Key]) -> list[str]:
        await self._trust_own_keys(scratch, keys)
        settings = [*_SETTINGS, f"cachedir={scratch}/cache", f"system_cachedir={scratch}/cache"]
        settings += [f"*.gpgkey=file://{scratch}/keys.asc"]
        if source or url:
            mirror = f"[kubernetes]\nbaseurl={url}/\ngpgcheck=1\n"
            entry = re.sub(r"(?m)^enabled\s*=.*\n?", "", source.entry) if source else mirror
            self.host.write(f"{scratch}/sources/kubernetes.repo", config.encoded(entry))
            settings += [f"reposdir={scratch}/sources", "*.skip_if_unavailable=0"]
        options = [f"--setopt={each}" for each in settings]
        return [*through_proxy(self.host, scratch), self.program, "--assumeyes", *PAST_HOLDS, *options]

    async def _download(self, scratch: str, command: list[str], packages: Sequence[str], version: Version) -> None:
        for package in packages:
            verb = "reinstall" if Version.find(await self.installed(package)) == version else "install"
            await self._ask([*command, verb, "--downloadonly", f"{package}-{str(version)[1:]}"])
        for download in self.host.path(f"{scratch}/cache").rglob("*.rpm"):
            inside = download.relative_to(self.host.path(f"{scratch}/cache"))
            if inside.parts[0].rpartition("-")[0] not in self._unsigned_repositories(scratch):
                await self._check_signature(scratch, f"{scratch}/cache/{inside}")

    def _unsigned_repositories(self, scratch: str) -> set[str]:
        settings = self._configured(_CONFIG, *self.source_files, f"{scratch}/sources/*")
        usual = settings.get("main", "gpgcheck", fallback="1")
        checks = {name: settings.get(name, "gpgcheck", fallback=usual) for name in settings.sections()}
        return {name for name, check in checks.items() if check.lower() in ("0", "false", "no", "off")}

    async def _check_signature(self, scratch: str, file: str) -> None:
        """rpm checks it, against a keyring of its own. dnf 5 checks none when it only downloads."""
        await self._ask([*_rpmkeys(scratch), "--checksig", "--verbose", file])

    def _unpack(self, file: str, into: str) -> list[str]:
        bare = ("--nodeps", "--noscripts", "--notriggers", "--noplugins", "--nosignature")
        return ["rpm", f"--root={into}", "--install", *bare, file]

    async def _install(self, work: Work, name: str, downloads: Sequence[str]) -> None:
        """rpm, because no one verb of dnf both upgrades and reinstalls. It leaves dnf's `exclude` lines in force."""
        await work.run(name, [*NO_RESTARTS, "rpm", "--upgrade", "--oldpackage", "--replacepkgs", *downloads])


def _rpmkeys(scratch: str) -> list[str]:
    """rpmkeys with a scratch database, set to refuse a package that is not signed."""
    return ["rpmkeys", f"--dbpath={scratch}/rpm", "--define=_pkgverify_level all"]
