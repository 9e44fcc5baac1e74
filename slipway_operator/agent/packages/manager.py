"""What apt and dnf have in common: packages are downloaded early, and installed later with no network."""

import asyncio
import fcntl
import json
import re
import shutil
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import BinaryIO, ClassVar

from slipway_operator.agent import kubelet
from slipway_operator.agent.host import RELEASES, Host
from slipway_operator.agent.packages import config, edits, signing_keys
from slipway_operator.agent.packages.config import Source, minor_of, without_logins
from slipway_operator.agent.packages.edits import FileSurvey
from slipway_operator.agent.packages.holds import Held, Move
from slipway_operator.agent.packages.signing_keys import KEY_TROUBLE, Key, KeyRefused
from slipway_operator.agent.work import ActionFailed, Tell, Work
from slipway_operator.core.text import format_duration, last_lines
from slipway_operator.core.versions import Version

LOCK_PATIENCE = timedelta(minutes=10)
_FLOCK = struct.Struct("hhqqi4x")
NO_RESTARTS = ("env", "SYSTEMD_OFFLINE=1")
"""With this, systemctl does nothing when a package's script calls it. The agent restarts the kubelet itself."""
PARTS = ("kubeadm", "kubelet")
"""kubeadm goes in before the drain and the kubelet after it, so each has a folder of its own."""

Mover = Callable[[str, Sequence[Move]], Held]


class PackageManager(ABC):
    name: ClassVar[str]
    format: ClassVar[str]
    programs: ClassVar[tuple[str, ...]]
    """Any of these downloads packages."""
    source_files: ClassVar[tuple[str, ...]]
    lock_files: ClassVar[tuple[str, ...]]
    file_name: ClassVar[str]
    """Finds the package and its version in the name of a download."""
    list_installed: ClassVar[tuple[str, ...]]
    list_download: ClassVar[tuple[str, ...]]
    verify: ClassVar[tuple[str, ...]]

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    async def owner_of(self, file: str) -> str:
        """The name of the package that owns the file. Empty if none does."""

    @abstractmethod
    async def installed(self, package: str) -> str:
        """The package's version with its revision. Empty if it is not installed."""

    async def diversions(self) -> dict[str, str]:
        """The files that an install writes under another name."""
        return {}

    @abstractmethod
    def _entries(self, file: str, text: str) -> list[str]:
        """A source file's text, cut into its repositories."""

    @abstractmethod
    def _hold_files(self) -> dict[str, Mover]: ...

    @abstractmethod
    def _key_files(self, source: Source) -> list[str]:
        """Where the keys are that the node trusts for that repository."""

    async def _keyrings(self) -> dict[str, bytes]:
        """What each keyring holds, by a name that a person can look for."""
        names = [file for source in self._sources() for file in self._key_files(source)]
        return {name: self.host.path(name).read_bytes() for name in names if self.host.path(name).is_file()}

    @abstractmethod
    async def _served_key(self, scratch: str, source: Source) -> tuple[str, bytes]:
        """The address at which the repository publishes its key, and the key."""

    @abstractmethod
    def _how_to_trust(self, source: Source | None, key_url: str) -> tuple[str, str]:
        """The keyring, and what a person does to put that key into it."""

    @abstractmethod
    async def _prepare(self, scratch: str, source: Source | None, url: str, keys: list[Key]) -> list[str]:
        """The start of a command that reads only that repository, and keeps its state in `scratch`.

        Given neither a source nor a URL, it reads all of the node's. `keys` stand in for older copies of themselves.
        """

    @abstractmethod
    async def _download(self, scratch: str, command: list[str], packages: Sequence[str], version: Version) -> None:
        """Downloads into the scratch folder, with the dependencies that the node lacks, and checks signatures."""

    @abstractmethod
    def _unpack(self, file: str, into: str) -> list[str]: ...

    @abstractmethod
    async def _install(self, work: Work, name: str, downloads: Sequence[str]) -> None: ...

    @property
    def program(self) -> str:
        return next((each for each in self.programs if self.host.path(f"/usr/bin/{each}").exists()), "")

    def is_staged(self, version: str) -> bool:
        return self.host.path(_staged(version)).is_dir()

    async def wait_for_locks(self, tell: Tell) -> None:
        """Waits for a program such as unattended-upgrades. It takes no lock, so it never gets in that one's way."""
        host = self.host
        present = [lock for lock in self.lock_files if host.path(lock).exists()]
        deadline = time.monotonic() + LOCK_PATIENCE.total_seconds()
        told = ""
        with ExitStack() as stack:
            files = {lock: stack.enter_context(host.path(lock).open("rb")) for lock in present}
            while held := [(holder, lock) for lock, file in files.items() if (holder := _holder(host, file))]:
                holder, lock = held[0]
                if time.monotonic() > deadline:
                    raise ActionFailed(
                        f"{holder} still holds the lock {lock} after {format_duration(LOCK_PATIENCE)}. "
                        "Let it finish or end it, and do not delete the file"
                    )
                if (reason := f"{holder} to release the lock {lock}") != told:
                    told = reason
                    tell(reason)
                await asyncio.sleep(0.5)
        if told:
            tell("the package manager")

    async def stage(self, version: str, repository: str, tell: Tell = lambda _: None) -> None:
        """Leaves the node's package lists, sources and keys alone. The folder gets its name only when it is whole."""
        if self.is_staged(version):
            return
        await self.wait_for_locks(tell)
        scratch = f"{RELEASES}/{version}/downloading"
        minor = minor_of(version)
        url = repository.replace("{minor}", minor).replace("{format}", self.format)
        source = self._source_for(minor, url)
        served: dict[str, list[Key]] = {}
        try:
            try:
                await self._download_all(scratch, source, url, version, signing_keys.proven(self.host))
            except KeyRefused:
                source = source or next((each.at(minor, url) for each in self._sources()), None)
                served = await signing_keys.search(source, partial(self._served_key, scratch)) if source else {}
                newer = list(chain(*(await self.keys_to_renew(*chain(*served.values()))).values()))
                if not newer:
                    raise
                await self._download_all(scratch, source, url, version, newer)
                signing_keys.save_proven(self.host, newer)
            self.host.path(f"{scratch}/packages").rename(self.host.path(_staged(version)))
        except ActionFailed as error:
            where = (source.url if source else url) or "this node's repositories"
            fix = "Mend that repository, or name a mirror in slipway.dev/package-repository"
            if isinstance(error, KeyRefused):
                keyring, how = self._how_to_trust(source, next(reversed(served), "KEY_URL"))
                fix = (
                    f"Its signing key is missing from {keyring} or has expired, and no renewal with the same "
                    f"fingerprint was found. Slipway trusts no new key. If this one is the publisher's, {how}"
                )
            message = f"{self.name} cannot get {version} from {where}: {error}. {fix}"
            raise ActionFailed(without_logins(self.host, message), output=error.output) from None
        finally:
            await asyncio.to_thread(shutil.rmtree, self.host.path(scratch), ignore_errors=True)

    async def unpack(self, version: str) -> str:
        """The folder that now holds that version's kubeadm and kubelet, neither of them installed."""
        into = f"{RELEASES}/{version}/unpacked"
        await asyncio.to_thread(shutil.rmtree, self.host.path(into), ignore_errors=True)
        self.host.path(into).mkdir()
        for part in PARTS:
            for file in self._staged_part(version, part, part):
                await self.unpack_file(file, into)
        return f"{into}/usr/bin"

    async def unpack_file(self, file: str, into: str) -> None:
        await self._ask(self._unpack(file, into))

    async def install(self, work: Work, name: str, version: str, part: str) -> None:
        """`part` is kubeadm, or kubelet, which brings kubectl. `name` tells this command apart within its step."""

        async def moves_now() -> str:
            return json.dumps(await self._moves(version, part))

        await self.wait_for_locks(work.tell)
        renewed = await self._renew_keys(work)
        moves = list(map(Move._make, json.loads(await work.remember(f"moves-{name}", moves_now))))
        aside = work.note_file(f"edits-{name}")
        if not edits.is_set_aside(self.host, aside):
            programs = f"{edits.REPLACED}/{await kubelet.installed_version(self.host, '/usr/bin')}/{part}"
            await asyncio.to_thread(edits.set_aside, self.host, await self.survey(version, part), aside, programs)
        try:
            await self._install(work, name, self._staged_part(version, part))
        except ActionFailed:
            await asyncio.to_thread(edits.bring_back, self.host, aside)
            raise
        await asyncio.to_thread(edits.bring_back, self.host, aside)
        await asyncio.to_thread(self.move_holds, moves)
        if part == "kubelet":
            await asyncio.to_thread(self._point_at, minor_of(version))
        work.output += renewed  # A status shows only the last lines.

    async def survey(self, version: str, part: str) -> FileSurvey:
        """How the node's files differ from the installed packages that this part would replace."""
        installed = [move.package for move in await self._moves(version, part) if move.old]
        owned = await self._ask([*self.list_installed, *installed]) if installed else ""
        # rpm exits with 1 for any difference.
        verified = (await self.host.execute([*self.verify, *installed])).output if installed else ""
        shipped = [await self._ask([*self.list_download, each]) for each in self._staged_part(version, part)]
        return edits.compare(self.host, owned, verified, "\n".join(shipped))

    async def holds_after(self, version: str, part: str) -> dict[str, Held]:
        """What would become of each file that may hold a package's version."""
        moves = await self._moves(version, part)
        return {file: mover(config.read(self.host, file), moves) for file, mover in self._hold_files().items()}

    async def keys_to_renew(self, *untried: Key) -> dict[str, list[Key]]:
        copies = [*signing_keys.proven(self.host), *untried]
        return signing_keys.of_keyrings(await self._keyrings(), copies) if copies else {}

    def source_to_move(self, minor: str) -> Source | None:
        sources = self._versioned()
        return sources[-1] if sources and all(source.minor != minor for source in sources) else None

    async def _download_all(self, scratch: str, source: Source | None, url: str, version: str, keys: list[Key]) -> None:
        await asyncio.to_thread(shutil.rmtree, self.host.path(scratch), ignore_errors=True)
        state = f"{scratch}/state"
        command = await self._prepare(state, source, url, keys)
        for part in PARTS:
            packages = [part, "kubectl"] if part == "kubelet" and await self.installed("kubectl") else [part]
            await self._download(state, command, packages, Version.parse(version))
            self._collect(state, f"{scratch}/packages/{part}")
        if self._downloads(f"{scratch}/packages/kubeadm", "kubelet"):
            raise ActionFailed("its kubeadm requires a newer kubelet, which may not go in before the drain")

    async def _renew_keys(self, work: Work) -> str:
        """The list is remembered, because rpm is without the key for a moment, and a crash then must not lose it."""

        async def stale() -> str:
            found = await self.keys_to_renew()
            return json.dumps({name: [key.fingerprint for key in keys] for name, keys in found.items()})

        done = ""
        for name, fingerprints in json.loads(await work.remember(f"keys-{work.attempt}", stale)).items():
            await self._renew(
                work, name, [key for key in signing_keys.proven(self.host) if key.fingerprint in fingerprints]
            )
            done += f"Renewed the signing key {', '.join(fingerprints)} in {name}.\n"
        return done

    async def _renew(self, work: Work, keyring: str, keys: list[Key]) -> None:
        self.host.update(keyring, signing_keys.renewed(self.host.path(keyring).read_bytes(), keys))

    async def _moves(self, version: str, part: str) -> list[Move]:
        names = (file.rpartition("/")[2] for file in self._staged_part(version, part))
        found = filter(None, (re.fullmatch(self.file_name, name) for name in names))
        return [Move(each["package"], await self.installed(each["package"]), each["version"]) for each in found]

    def move_holds(self, moves: Sequence[Move]) -> None:
        for file, mover in self._hold_files().items():
            self.host.update(file, config.encoded(mover(config.read(self.host, file), moves).text))

    async def _ask(self, argv: Sequence[str]) -> str:
        code, output = await self.host.execute(argv)
        if not code:
            return output
        output = without_logins(self.host, output)
        if trouble := KEY_TROUBLE.search(output):
            raise KeyRefused(trouble[0], output=output)
        # apt's first error is the cause, and its last only sums up.
        cause = next(iter(re.findall(r"(?m)^E: (.{1,300})", output)), last_lines(output, 1, 300))
        raise ActionFailed(cause.rstrip(".") or f"exit code {code}", output=output)

    def _staged_part(self, version: str, part: str, package: str = "") -> list[str]:
        return self._downloads(f"{_staged(version)}/{part}", package)

    def _downloads(self, folder: str, package: str = "") -> list[str]:
        return config.matching(self.host, [f"{folder}/{package}[-_][0-9]*" if package else f"{folder}/*"])

    def _collect(self, state: str, folder: str) -> None:
        self.host.path(folder).mkdir(parents=True)
        downloads = list(self.host.path(state).rglob(f"*.{self.format}"))
        if not downloads:
            raise ActionFailed("it downloaded nothing")
        for file in downloads:
            file.rename(self.host.path(folder) / file.name)

    def _sources(self) -> list[Source]:
        texts = {file: config.read(self.host, file) for file in config.matching(self.host, self.source_files)}
        found = (Source.of(file, entry) for file, text in texts.items() for entry in self._entries(file, text))
        return list(filter(None, found))

    def _versioned(self) -> list[Source]:
        """Oldest minor first."""
        return sorted((each for each in self._sources() if each.minor), key=lambda source: int(source.minor[3:]))

    def _source_for(self, minor: str, url: str) -> Source | None:
        """The node's own entry, with its key and options, moved to that minor or to the user's mirror."""
        sources = self._versioned()
        return next((each for each in sources if each.minor == minor), sources[-1]).at(minor, url) if sources else None

    def _point_at(self, minor: str) -> None:
        """Moves the node's repository, so that it is offered this minor's patches from now on."""
        if own := self.source_to_move(minor):
            text = config.read(self.host, own.file).replace(own.entry, own.at(minor).entry)
            self.host.update(own.file, config.encoded(text))


def _staged(version: str) -> str:
    return f"{RELEASES}/{version}/packages"


def _holder(host: Host, file: BinaryIO) -> str:
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)))
    if kind == fcntl.F_UNLCK:
        return ""
    try:
        return f"{host.path(f'/proc/{pid}/comm').read_text().strip()} (process {pid})"
    except OSError:
        return f"process {pid}" if pid > 0 else "another program"
